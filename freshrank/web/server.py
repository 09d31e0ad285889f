"""The routes, and what every request passes through."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from freshrank.config import Settings
from freshrank.web import access
from freshrank.web.backend import Backend
from freshrank.web.replies import Refusal, RefusalError, reply

_SHUTDOWN_S = 3
_PROBES = "/health/live", "/health/ready"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@asynccontextmanager
async def serving(
    backend: Backend, settings: Settings, listener: socket.socket
) -> AsyncIterator[None]:
    app = web.Application(middlewares=[_gatekeeper(backend, settings)])
    app.add_routes(_operations(backend))
    # No access log: the paths hold user ids.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _operations(backend: Backend) -> list[web.RouteDef]:
    async def live(_: web.Request) -> web.Response:
        """A role that fails or stalls ends the process, so answering at all is the test."""
        return reply({"status": "live"})

    async def ready(_: web.Request) -> web.Response:
        if cause := backend.unready():
            raise RefusalError(503, cause)
        return reply({"status": "ready"})

    async def metrics(_: web.Request) -> web.Response:
        text = await asyncio.to_thread(generate_latest, backend.meters.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return [
        web.get("/health/live", live),
        web.get("/health/ready", ready),
        web.get("/metrics", metrics),
    ]


def _gatekeeper(backend: Backend, settings: Settings) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, resource = time.monotonic(), request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        try:
            if route not in _PROBES:
                access.check_site(request, settings)
                access.check_token(request, settings)
            response = await handler(request)
        except RefusalError as refusal:
            response = reply(Refusal(str(refusal)), refusal.status)
        except web.HTTPClientError as error:
            response = reply(Refusal(error.text or error.reason), error.status)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        response.headers.update(_HEADERS)
        backend.meters.requests.labels(route, response.status).observe(time.monotonic() - started)
        return response

    return admit
