"""SASL OAUTHBEARER on the real broker, with a token endpoint on the loopback interface."""

import asyncio
import logging
import time
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from freshrank.client import Client
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka import tokens
from freshrank.streams.kafka.connection import (
    KafkaUnavailableError,
    RefusedError,
    connection_options,
)
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer

SECRET = "never-to-be-shown"
OAUTH = {"mechanism": "OAUTHBEARER", "username": "ann", "password": SECRET}
PROVIDERS = """
import time
from tests.guarded import unsigned_token

def bare():
    return unsigned_token("root", 600)

def with_expiry():
    return bare(), int(1000 * (time.time() + 600))

def nothing():
    return None
"""


def settings_for(guarded, prefix, security):
    return load_settings(kafka=guarded.address, prefix=prefix, partitions=1, security=security)


def test_both_libraries_outlive_their_tokens_and_log_no_secret(
    guarded, prefix, caplog, monkeypatch
):
    endpoint = guarded.endpoint
    monkeypatch.setattr(endpoint, "lifetime_s", 4)
    monkeypatch.setattr(endpoint, "issued", [])
    settings = settings_for(guarded, prefix, guarded.security("root", extensions=f"test={prefix}"))

    async def use(client, reader):
        topic, writer = client.topics.clicks, TransactionalProducer(settings, prefix, prefix, 30)
        await writer.fence()
        async with TopicReader(settings, topic) as topic_reader:
            for _ in range(3):
                client.click("sent", "story")
                await asyncio.to_thread(client.flush)
                await writer.commit([Outgoing(topic, b"committed", b"", 0)], {})
                followed = []
                while len(followed) < 2:
                    followed += [record.key for record in await topic_reader.poll(0.1)]
                assert followed == [next(reader).key, next(reader).key] == [b"sent", b"committed"]
                await asyncio.sleep(0.6 * endpoint.lifetime_s)
        await writer.close()

    with (
        caplog.at_level(logging.DEBUG),
        Client(settings) as client,
        closing(read(settings, client.topics.clicks, follow=True, timeout=60)) as reader,
    ):
        asyncio.run(asyncio.wait_for(use(client, reader), 120))
    assert len(endpoint.issued) > 1
    assert "OAUTHBEARER" in caplog.text
    assert not any(secret in caplog.text for secret in [endpoint.secret, *endpoint.issued])


@pytest.mark.parametrize("function", ["bare", "with_expiry"])
def test_a_function_named_in_the_settings_can_give_the_token(
    guarded, prefix, function, monkeypatch
):
    Path("my_tokens.py").write_text(PROVIDERS)
    monkeypatch.syspath_prepend(".")
    security = {"mechanism": "OAUTHBEARER", "ca_file": guarded.ca_file}
    settings = settings_for(guarded, prefix, security | {"token_provider": f"my_tokens:{function}"})
    with Client(settings) as client:
        client.click("ann", "story")
    assert [record.key for record in read(settings, client.topics.clicks)] == [b"ann"]
    with pytest.raises(RefusedError, match="must return a token"):
        Client(settings_for(guarded, prefix, security | {"token_provider": "my_tokens:nothing"}))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"password": SECRET}, RefusedError, r"refused to give a token \(invalid_client\)"),
        ({"scope": "other"}, RefusedError, "refused the OAUTHBEARER login; check the token's"),
        (
            {"ca_file": None},
            KafkaUnavailableError,
            "cannot get a token .*CERTIFICATE_VERIFY_FAILED",
        ),
    ],
)
def test_a_refusal_says_whose_it_is(guarded, prefix, changes, kind, message):
    with pytest.raises(kind, match=message) as caught:
        Client(settings_for(guarded, prefix, guarded.security("root", **changes)))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_token_is_shared_renewed_early_and_kept_through_an_outage(guarded, monkeypatch):
    endpoint, started = guarded.endpoint, time.time()
    security = load_settings(security=guarded.security("ann")).security
    shared = tokens.Tokens(tokens.from_endpoint(security, endpoint.secret), {})

    def token_after(share):
        monkeypatch.setattr(time, "time", lambda: started + share * endpoint.lifetime_s)
        return shared.token()

    first = token_after(0)
    assert token_after(0.45) == first
    assert (second := token_after(0.55)) != first
    monkeypatch.setattr(endpoint, "is_down", True)
    assert token_after(1.5) == second
    with pytest.raises(ConnectionError, match="token"):
        token_after(1.6)
    endpoint.is_down = False
    assert token_after(1.6) != second


@pytest.mark.parametrize(
    ("security", "message"),
    [
        (OAUTH, "needs token_url or token_provider"),
        (OAUTH | {"token_url": "http://login.example/token"}, "must begin with https://"),
        (OAUTH | {"token_url": f"https://ann:{SECRET}@login.example"}, "hold no login"),
        (OAUTH | {"token_url": "https://login.example", "password": None}, "also needs password"),
        (OAUTH | {"token_provider": "mine:token"}, "would ignore username, password"),
        (OAUTH | {"mechanism": "PLAIN", "scope": "kafka"}, 'scope needs mechanism = "OAUTHBEARER"'),
        (OAUTH | {"token_url": "https://login.example", "extensions": "x"}, "security.extensions"),
        ({"mechanism": "OAUTHBEARER", "token_provider": "no_such:token"}, "on PYTHONPATH"),
    ],
)
def test_bad_oauth_settings_are_named_and_never_quoted(security, message):
    with pytest.raises(FreshrankError, match=message) as caught:
        connection_options(load_settings(security=security))
    assert SECRET not in "".join(traceback.format_exception(caught.value))
