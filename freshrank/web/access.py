"""Who may ask: the holder of the token or, when there is none, this machine's own programs."""

import hashlib
import hmac
from urllib.parse import urlsplit

from aiohttp import web

from freshrank.config import Settings, is_loopback
from freshrank.runtime.http_error import HttpError


def check_token(request: web.Request, settings: Settings) -> None:
    if settings.http_token is None:
        return
    scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
    expected = settings.http_token.get_secret_value()
    # Digests are compared, so that not even the token's length shows in the timing.
    matches = hmac.compare_digest(_digest(offered.strip()), _digest(expected))
    if scheme.lower() != "bearer" or not matches:
        raise HttpError(401, "send this deployment's http_token as `Authorization: Bearer ...`")


def check_site(request: web.Request, settings: Settings) -> None:
    """Without a token, any page open in a browser on this machine could otherwise get in:
    by pointing its own name at 127.0.0.1, or by posting a form."""
    if settings.http_token is not None:
        return
    if not is_loopback(_hostname(request.host)):
        raise HttpError(
            403, "the Host header is not a loopback address; set http_token to serve other names"
        )
    if request.method not in ("GET", "HEAD"):
        origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
        if origin not in (None, f"http://{request.host}") or site not in (None, "same-origin"):
            raise HttpError(403, "a page on another site may not post here")


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
