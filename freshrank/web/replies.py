"""Answers as JSON, refusals included."""

import msgspec
from aiohttp import web

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ErrorBody(msgspec.Struct):
    """Why a request was refused, and what to do about it."""

    error: str


def reply(content: object, status: int = 200) -> web.Response:
    return reply_with(msgspec.json.encode(content), status)


def reply_with(encoded: bytes, status: int) -> web.Response:
    return web.Response(
        body=encoded,
        status=status,
        content_type="application/json",
        headers=_HEADERS.get(status),
    )
