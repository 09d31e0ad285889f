"""Tokens for SASL OAUTHBEARER, from an OAuth endpoint or from a function of the user's."""

import asyncio
import logging
import pkgutil
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx2
from aiokafka import abc
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import OAuth2Client
from kafka.net.sasl import oauth

from freshrank.config.security import Security
from freshrank.errors import FreshrankError

_TIMEOUT_S = 5
_RETRY_S = 2
_UNSTATED_LIFETIME_S = 60
# The errors of RFC 6749, section 5.2, and the one that many servers add. Others may pass.
_REFUSALS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied"),
)

# A token, and when it expires in epoch seconds.
Source = Callable[[], tuple[str, float]]

_log = logging.getLogger(__name__)


class NoTokenError(FreshrankError, ConnectionError):
    """No token could be had. To Kafka's clients it is a failed connection, so they try again."""


class TokenRefusedError(NoTokenError):
    """The endpoint does not accept these credentials."""


class Tokens(oauth.AbstractTokenProvider):  # type: ignore[misc]
    """The token that all of a process's connections share, for kafka-python.

    It is renewed from half way through its life, and serves on while a renewal fails.
    """

    def __init__(self, source: Source, extensions: dict[str, str]) -> None:
        self._source, self._extensions = source, extensions
        self._lock = threading.Lock()
        self._token = ""
        self._renew_at = self._expires_at = 0.0

    def token(self) -> str:
        with self._lock:
            if time.time() >= self._renew_at:
                self._renew()
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def _renew(self) -> None:
        try:
            self._token, self._expires_at = self._source()
            self._renew_at = (time.time() + self._expires_at) / 2
        except NoTokenError as error:
            if time.time() >= self._expires_at:
                raise
            _log.warning("The last token serves until it expires: %s", error)
            self._renew_at = min(time.time() + _RETRY_S, self._expires_at)


class AsyncTokens(abc.AbstractTokenProvider):  # type: ignore[misc]
    """The process's shared token, for aiokafka."""

    def __init__(self, tokens: Tokens) -> None:
        self.blocking = tokens

    async def token(self) -> str:
        return await asyncio.to_thread(self.blocking.token)

    def extensions(self) -> dict[str, str]:
        return self.blocking.extensions()


def from_endpoint(security: Security, secret: str) -> Source:
    """OAuth's client credentials grant. The system's CAs are trusted, and those of `ca_file`."""
    url, context = str(security.token_url), ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if security.ca_file:
        context.load_verify_locations(security.ca_file)

    def fetch() -> tuple[str, float]:
        try:
            with OAuth2Client(
                security.username, secret, scope=security.scope, verify=context, timeout=_TIMEOUT_S
            ) as client:
                answer = client.fetch_token(url, grant_type="client_credentials")
            expires_at = answer.get("expires_at") or time.time() + _UNSTATED_LIFETIME_S
            return str(answer["access_token"]), float(expires_at)
        except AuthlibBaseError as error:
            if error.error not in _REFUSALS:
                raise NoTokenError(f"{url} gave no token ({error.error})") from None
            raise TokenRefusedError(
                f"{url} refused to give a token ({error.error}); check security.username, "
                "security.password and security.scope"
            ) from None
        except httpx2.HTTPError as error:
            raise NoTokenError(f"cannot get a token from {url}: {error!r}") from None
        except (KeyError, TypeError, ValueError):  # what it did answer may hold a secret
            raise NoTokenError(f"{url} answered with no token; check security.token_url") from None

    return fetch


def from_function(path: str) -> Source:
    """`path` comes from this process's own settings, never from Kafka."""
    try:
        function: Callable[[], Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise FreshrankError(
            f"cannot import security.token_provider ({error}); put its module on PYTHONPATH"
        ) from error

    def call() -> tuple[str, float]:
        try:
            answer = function()
        except Exception as error:
            raise NoTokenError(f"security.token_provider ({path}) failed: {error!r}") from error
        match answer:
            case str():
                return answer, 0.0  # it is asked again for every connection
            case (str(token), int(expires_ms) | float(expires_ms)):
                return token, expires_ms / 1000
        raise TokenRefusedError(
            f"security.token_provider ({path}) must return a token, or a token and its expiry in "
            "epoch milliseconds"
        )

    return call
