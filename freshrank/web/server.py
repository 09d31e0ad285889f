"""The server, its pages, and what every request passes through."""

import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from importlib.resources.abc import Traversable

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from freshrank.config import Settings
from freshrank.errors import RuleError
from freshrank.messages import MAX_MESSAGE_BYTES
from freshrank.runtime.http_error import HttpError
from freshrank.web import access, ranking, watching
from freshrank.web.backend import Backend
from freshrank.web.forwarding import Forwarder
from freshrank.web.operations import Operation, check_query, openapi
from freshrank.web.replies import ErrorBody, reply

_SHUTDOWN_S = 3
_PAGES = {"dashboard.html": "/", "api.html": "/docs"}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_TYPES["LICENSE"] = "text/plain"  # the chart library's
_HEADERS = {
    # With Trusted Types and no policy, a browser refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(
    backend: Backend, settings: Settings, listener: socket.socket, extra: Sequence[Operation] = ()
) -> AsyncIterator[None]:
    forwarder = Forwarder(backend.deployment)
    questions = ranking.operations(backend, forwarder, settings.declared)
    operations = [*questions, *extra, *watching.operations(backend, settings)]
    # The pages hold no data, so they need no token; they ask the person for it.
    pages = _pages(operations)
    public = {page.path for page in pages} | {one.path for one in operations if one.public}
    queries = {page.path: list[str]() for page in pages}
    queries |= {one.path: one.query_names for one in operations}
    gatekeeper = _gatekeeper(backend, settings, public, queries)
    app = web.Application(middlewares=[gatekeeper], client_max_size=MAX_MESSAGE_BYTES)
    app.add_routes([*pages, *(operation.route() for operation in operations)])
    # No access log: the paths hold user ids.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S, logger=_log)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
        await forwarder.close()


def _pages(operations: Sequence[Operation]) -> list[web.RouteDef]:
    def page(path: str, content: bytes, kind: str) -> web.RouteDef:
        async def send(_: web.Request) -> web.Response:
            return web.Response(body=content, content_type=kind, charset="utf-8")

        return web.get(path, send)

    pages = [page("/openapi.json", msgspec.json.encode(openapi(operations)), "application/json")]
    for path, file in _files_in(files(__package__) / "static", "/static"):
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            pages.append(page(_PAGES.get(file.name, path), file.read_bytes(), kind))
    return pages


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        own = f"{path}/{entry.name}"
        yield from _files_in(entry, own) if entry.is_dir() else [(own, entry)]


def _gatekeeper(
    backend: Backend, settings: Settings, public: set[str], queries: Mapping[str, list[str]]
) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, resource = time.monotonic(), request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        try:
            if route not in watching.PROBES:  # an orchestrator calls them by any name
                access.check_site(request, settings)
            if route not in public:
                access.check_token(request, settings)
            if resource:
                check_query(request, queries[route])
            response = await handler(request)
        except HttpError as refused:
            response = reply(ErrorBody(str(refused)), refused.status)
        except RuleError as error:
            response = reply(ErrorBody(str(error)), 400)
        except web.HTTPClientError as error:
            response = reply(ErrorBody(error.text or error.reason), error.status)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except (ConnectionError, web.RequestPayloadError):
            response = reply(ErrorBody("the body was cut short, or wrongly encoded"), 400)
        except Exception:
            _log.exception("A request to %s failed.", route)
            response = reply(ErrorBody("freshrank failed; its log has the cause"), 500)
        response.headers.update(_HEADERS)
        backend.metrics.requests.labels(route, response.status).observe(time.monotonic() - started)
        return response

    return admit


def _without_the_request(record: logging.LogRecord) -> bool:
    """aiohttp quotes a header that it cannot parse, and that header may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_log.addFilter(_without_the_request)
