"""The options with which every client connects to Kafka, and the reason when Kafka refuses them."""

import logging
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freshrank.config import Settings
from freshrank.config.security import Security
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.waiting import run_apart

if TYPE_CHECKING:
    from freshrank.streams.kafka.tokens import AsyncTokens, Tokens

_PROBE_TIMEOUT_MS = 4000
# At DEBUG these log each request, and a login request can be the password or token itself.
_WIRE_LOGGERS = ("kafka.net.connection", "kafka.protocol.parser", "aiokafka.conn")
_PROVIDER = "sasl_oauth_token_provider"
_accepted: set[tuple[str, Security]] = set()


class KafkaUnavailableError(FreshrankError):
    """A request failed. A command gives up; a running process tries again."""


class RefusedError(FreshrankError):
    """The broker and these settings do not trust each other. Trying again cannot help."""


class _Unprintable(str):
    """kafka-python logs its whole configuration at DEBUG."""

    def __repr__(self) -> str:
        return "'**********'"


def connection_options(settings: Settings) -> dict[str, Any]:
    """For any client of aiokafka."""
    return {"bootstrap_servers": settings.kafka, **_security_options(settings.security)}


def blocking_options(settings: Settings) -> dict[str, Any]:
    """For any client of kafka-python, which names its options as aiokafka does."""
    options = connection_options(settings)
    if _PROVIDER in options:
        options[_PROVIDER] = options[_PROVIDER].blocking
    return options


def codec_of(settings: Settings, *, unset: str | None = None) -> str | None:
    """A producer's `compression_type`."""
    return None if settings.compression == "none" else settings.compression or unset


def check_access(settings: Settings, *, again: bool = False) -> None:
    """Raise `RefusedError` if that is what a connection comes to. Silence is not a refusal.

    The clients would retry a wrong password until they time out, and then not say why.
    """
    key = settings.kafka, settings.security
    if settings.security.chosen_protocol == "PLAINTEXT" or (key in _accepted and not again):
        return
    if run_apart(_logs_in(settings)):
        _accepted.add(key)


def protocol_hint(security: Security) -> str:
    """A listener that speaks another protocol just hangs up, as a dead one does."""
    if security.chosen_protocol == "PLAINTEXT":
        return "If it needs TLS or SASL, set [security]"
    return (
        f"Its listener must speak {security.chosen_protocol} (security.protocol) and, if it asks "
        "for a client certificate, trust security.cert_file"
    )


async def _logs_in(settings: Settings) -> bool:
    from aiokafka import errors
    from aiokafka.conn import collect_hosts, create_conn

    security = settings.security
    options = _security_options(security)
    if _PROVIDER in options:
        _require_token(options[_PROVIDER].blocking)
    try:
        hosts = collect_hosts(settings.kafka)
    except ValueError:
        return False
    for host, port, _ in hosts:
        kafka = f"Kafka at {host}:{port}"
        try:
            link = await create_conn(host, port, request_timeout_ms=_PROBE_TIMEOUT_MS, **options)
            try:
                if _PROVIDER in options:
                    await _require_welcome(link)
            finally:
                link.close()
        except ssl.SSLCertVerificationError as error:
            raise RefusedError(
                f"the certificate of {kafka} is not trusted ({error.verify_message.rstrip('.')}); "
                "security.ca_file must hold its CA, and --kafka a name that it was issued for"
            ) from None
        except errors.SaslAuthenticationFailed:
            raise _refused_login(security, kafka) from None
        except errors.UnsupportedSaslMechanismError:
            raise RefusedError(
                f"{kafka} does not offer {security.mechanism}; change security.mechanism"
            ) from None
        except errors.IllegalSaslStateError:
            raise RefusedError(
                f"{kafka} takes no SASL login on that port; check the port and security.protocol"
            ) from None
        except (errors.KafkaError, OSError, ValueError, OverflowError):
            continue
        return True
    return False


def _require_token(tokens: "Tokens") -> None:
    from freshrank.streams.kafka.tokens import NoTokenError, TokenRefusedError

    try:
        tokens.token()
    except TokenRefusedError as error:
        raise RefusedError(str(error)) from None
    except NoTokenError as error:
        raise KafkaUnavailableError(str(error)) from None


async def _require_welcome(link: Any) -> None:
    """aiokafka overlooks the broker's answer to a token. A refusal shows at the next request."""
    from aiokafka.errors import KafkaConnectionError, SaslAuthenticationFailed
    from aiokafka.protocol.metadata import MetadataRequest

    with suppress(KafkaConnectionError):
        if (await link.send(MetadataRequest([]))).brokers:
            return
    raise SaslAuthenticationFailed


def _refused_login(security: Security, kafka: str) -> RefusedError:
    advice = "security.username, security.password and security.mechanism"
    if security.mechanism == "OAUTHBEARER":
        advice = "the token's issuer, audience and scope, and security.extensions"
    return RefusedError(f"{kafka} refused the {security.mechanism} login; check {advice}")


@cache  # loading the system's CAs takes tens of milliseconds
def _security_options(security: Security) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": security.chosen_protocol}
    if security.uses_tls:
        options["ssl_context"] = _tls_context(security)
    if security.uses_sasl:
        options["sasl_mechanism"] = security.mechanism
        if security.mechanism == "OAUTHBEARER":
            options[_PROVIDER] = _token_provider(security)
        else:
            options["sasl_plain_username"] = security.username
            options["sasl_plain_password"] = _Unprintable(_password(security))
        for name in _WIRE_LOGGERS:
            logging.getLogger(name).addFilter(_is_above_debug)
    return options


def _token_provider(security: Security) -> "AsyncTokens":
    from freshrank.streams.kafka import tokens  # few need its libraries, which are slow to load

    if security.token_provider:
        source = tokens.from_function(security.token_provider)
    else:
        source = tokens.from_endpoint(security, _password(security))
    pairs = security.extensions.split(",") if security.extensions else []
    return tokens.AsyncTokens(tokens.Tokens(source, dict(pair.split("=", 1) for pair in pairs)))


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG


def _password(security: Security) -> str:
    if security.password:
        return security.password.get_secret_value()
    assert security.password_file
    try:
        password = _read("password_file", security.password_file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FreshrankError("security.password_file is not UTF-8 text") from None
    if not (password := password.rstrip("\r\n")):
        raise FreshrankError("security.password_file is empty")
    return password


def _tls_context(security: Security) -> ssl.SSLContext:
    for name in ("ca_file", "cert_file", "key_file"):
        if path := getattr(security, name):
            _read(name, path)  # OpenSSL would not say which file it missed
    try:
        context = ssl.create_default_context(cafile=security.ca_file)
    except ssl.SSLError:
        raise FreshrankError(
            f"security.ca_file ({security.ca_file}) holds no PEM certificate; export one from a "
            "Java truststore with `keytool -exportcert -rfc`"
        ) from None
    # Python 3.13 sets this, and then refuses CAs that Java accepts, such as Strimzi's.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if security.cert_file:
        # Given no password at all, OpenSSL would prompt on the terminal.
        password = security.key_password.get_secret_value() if security.key_password else ""
        try:
            context.load_cert_chain(security.cert_file, security.key_file, password)
        except ssl.SSLError:
            raise FreshrankError(
                f"cannot use security.cert_file ({security.cert_file}): it must be PEM, with its "
                "own key in it or in key_file, and key_password if that key is encrypted"
            ) from None
    return context


def _read(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # The path is left out, in case a secret was put in its place.
        raise FreshrankError(f"cannot read security.{name}: {error.strerror}") from None
