import asyncio
import logging
import re
import ssl
import time
import traceback
from contextlib import closing
from pathlib import Path

import pytest
import trustme

from freshrank.client import Client
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka import admin
from freshrank.streams.kafka.connection import RefusedError, connection_options
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.reading import read
from tests.deployment import Deployment
from tests.secure import pkcs8

SECRET = "never-to-be-shown"
LOGIN = {"mechanism": "PLAIN", "username": "ann", "password": SECRET}


def round_trip(settings):
    """Through kafka-python's three clients, and an aiokafka consumer."""
    with Client(settings, prefix=settings.prefix) as client:
        client.click("ann", "story")

    async def follow():
        async with TopicReader(settings, client.topics.clicks) as clicks:
            return [record.key async for records in clicks.catch_up() for record in records]

    return [record.key for record in read(settings, client.topics.clicks)] + asyncio.run(follow())


def test_run_learns_and_scores_over_scram_and_keeps_the_password(secure_broker, prefix, tmp_path):
    made = Deployment(secure_broker.address, prefix, tmp_path, 1, secure_broker.security())
    with closing(made) as deployment:
        deployment.start()
        deployment.client.impression("ann", ["a", "b"], ts=1000)
        deployment.client.click("ann", "b", ts=1100)
        deployment.wait_until_learned(2, clicks=1)
        assert deployment.wait_for_list("ann").user == "ann"
        assert deployment.stop() == 0
        written = [record.value for record in read(deployment.settings, deployment.topics.control)]
        written += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        assert not any(secure_broker.password.encode() in content for content in written)

        wrong = deployment.command("run", "--state", "other", security__password=SECRET)
        assert (wrong.returncode, wrong.stderr.count("\n")) == (1, 1), wrong.stderr
        assert "refused the SCRAM-SHA-512 login" in wrong.stderr


def test_plain_works_and_even_debug_logs_hold_no_password(secure_broker, prefix, caplog):
    Path("password").write_text(secure_broker.password + "\r\n")
    security = secure_broker.security("PLAIN", password=None, password_file="password")
    settings = load_settings(
        kafka=secure_broker.address, prefix=prefix, partitions=1, security=security
    )
    with caplog.at_level(logging.DEBUG):
        assert round_trip(settings) == [b"ann", b"ann"]
    assert "sasl_plain_password" in caplog.text
    assert secure_broker.password not in caplog.text


def test_a_client_certificate_opens_a_listener_that_demands_one(secure_broker, prefix):
    certificate = secure_broker.ca.issue_cert("freshrank", common_name="freshrank")
    certificate.cert_chain_pems[0].write_to_path("client.pem")
    Path("client.key").write_bytes(pkcs8(certificate, SECRET))
    files = {"ca_file": secure_broker.ca_file, "cert_file": "client.pem", "key_file": "client.key"}
    common = {"kafka": secure_broker.mutual_address, "prefix": prefix, "partitions": 1}
    settings = load_settings(**common, security=files | {"key_password": SECRET})
    assert round_trip(settings) == [b"ann", b"ann"]
    with pytest.raises(FreshrankError, match="key_password if that key is encrypted"):
        Client(load_settings(**common, security=files))


@pytest.mark.parametrize(
    ("changes", "host", "message"),
    [
        ({"password": SECRET}, "127.0.0.1", "refused the SCRAM-SHA-512 login"),
        ({"mechanism": "PLAIN", "password": SECRET}, "127.0.0.1", "refused the PLAIN login"),
        ({"mechanism": "SCRAM-SHA-256"}, "127.0.0.1", "does not offer SCRAM-SHA-256"),
        ({"ca_file": "stranger.pem"}, "127.0.0.1", "is not trusted .*security.ca_file"),
        ({"ca_file": None}, "127.0.0.1", "is not trusted"),
        ({}, "localhost", "is not trusted .*not valid for 'localhost'"),
    ],
)
def test_a_refusal_is_explained_without_waiting_for_a_timeout(
    secure_broker, changes, host, message
):
    trustme.CA().cert_pem.write_to_path("stranger.pem")
    address = f"{host}:{secure_broker.listeners.sasl_port}"
    started = time.monotonic()
    with pytest.raises(RefusedError, match=message) as caught:
        Client(load_settings(kafka=address, security=secure_broker.security(**changes)))
    assert time.monotonic() - started < admin.CONNECT_TIMEOUT_MS / 1000
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_listener_of_another_protocol_is_named_as_a_cause(broker, secure_broker, monkeypatch):
    monkeypatch.setattr(admin, "CONNECT_TIMEOUT_MS", 300)
    login = secure_broker.security()
    in_the_clear = login | {"protocol": "SASL_PLAINTEXT", "ca_file": None}
    for address, security, message in [
        (secure_broker.address, None, r"If it needs TLS or SASL, set \[security\]"),
        (broker.address, login, "must speak SASL_SSL"),
        (broker.address, in_the_clear, "takes no SASL login"),
        (secure_broker.mutual_address, {"ca_file": secure_broker.ca_file}, "client certificate"),
    ]:
        with pytest.raises(FreshrankError, match=message):
            Client(load_settings(kafka=address, security=security))


@pytest.mark.parametrize(
    ("security", "protocol"),
    [
        ({}, "PLAINTEXT"),
        (LOGIN, "SASL_SSL"),
        ({"protocol": "SSL"}, "SSL"),
        (LOGIN | {"protocol": "SASL_PLAINTEXT"}, "SASL_PLAINTEXT"),
    ],
)
def test_a_login_is_encrypted_unless_the_opposite_was_asked_for(security, protocol):
    settings = load_settings(security=security)
    options = connection_options(settings)
    assert options["security_protocol"] == protocol
    assert ("ssl_context" in options) == protocol.endswith("SSL")
    assert SECRET not in f"{settings} {settings!r} {options}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"security": LOGIN | {"protocol": "PLAINTEXT"}}, "would ignore mechanism, username"),
        ({"security": {"password": SECRET}}, "SASL also needs mechanism .* and username"),
        ({"security": LOGIN | {"password": ""}}, "SASL also needs password"),
        ({"security": LOGIN | {"password_file": "x"}}, "not both"),
        ({"security": LOGIN | {"password": [SECRET]}}, "security.password: "),
        ({"security": {"pasword": SECRET}}, "security.pasword"),
        ({"security": {"key_password": SECRET}}, "set cert_file"),
        ({"security": {"ca_file": "missing"}}, "cannot read security.ca_file: No such file"),
        ({"security": {"ca_file": __file__}}, "holds no PEM certificate"),
        ({"security": LOGIN | {"password": None, "password_file": SECRET}}, "cannot read"),
        ({"kafka": f"ann:{SECRET}@127.0.0.1:9092"}, "must not hold a login"),
    ],
)
def test_bad_security_settings_are_named_and_never_quoted(flags, message):
    with pytest.raises(FreshrankError, match=message) as caught:
        connection_options(load_settings(**flags))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_manuals_examples_give_the_protocols_it_names(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "security.md").read_text(encoding="utf-8")
    login, certificate, *oauth = re.findall(r"```toml\n(.*?)```", manual, re.S)
    Path("freshrank.toml").write_text(certificate)
    assert load_settings().security.chosen_protocol == "SSL"
    Path("freshrank.toml").write_text(login)
    monkeypatch.setenv("FRESHRANK_SECURITY__PASSWORD", "007")
    security = load_settings().security
    assert (security.chosen_protocol, security.password.get_secret_value()) == ("SASL_SSL", "007")
    endpoint, function = oauth
    Path("freshrank.toml").write_text(endpoint)
    assert load_settings().security.token_url
    monkeypatch.delenv("FRESHRANK_SECURITY__PASSWORD")
    Path("freshrank.toml").write_text(function)
    assert load_settings().security.chosen_protocol == "SASL_SSL"


def test_the_strict_rules_of_newer_pythons_are_not_applied(secure_broker, monkeypatch):
    def as_in_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    create = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    settings = load_settings(security=secure_broker.security(username="strict"))
    context = connection_options(settings)["ssl_context"]
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
