"""The operations for probes, Prometheus and the dashboard."""

import asyncio
import uuid

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from freshrank.config import Settings
from freshrank.runtime.http_error import HttpError
from freshrank.runtime.metrics import Point
from freshrank.runtime.status import Status
from freshrank.web.backend import Backend
from freshrank.web.operations import Operation, Parameter
from freshrank.web.replies import reply

PROBES = "/health/live", "/health/ready"
_AFTER = Parameter("after", "query", "integer", "Only the points later than this `at_ms`.")
_PROCESS = Parameter("process", "query", "string", "Ignore `after` unless this process answers.")


class Health(msgspec.Struct):
    """A probe's answer."""

    status: str


class Readings(msgspec.Struct):
    """The dashboard's figures and curves.

    `age_s` is the time since `overview` was read; it grows while Kafka is out of reach.
    `process` is new at each start. A trainer that is silent for `patience_ms` is late.
    """

    overview: Status | None
    age_s: float
    unready: str | None
    points: list[Point]
    process: str
    patience_ms: int
    window_ms: int


def operations(backend: Backend, settings: Settings) -> list[Operation]:
    measured, process = backend.metrics, uuid.uuid4().hex

    async def live(_: web.Request) -> web.Response:
        """Whether the process runs.

        A role that fails or stalls ends the process, so answering at all is the test.
        """
        return reply(Health("live"))

    async def ready(_: web.Request) -> web.Response:
        """Whether the state is restored. A standby is ready."""
        if cause := backend.unready():
            raise HttpError(503, cause)
        return reply(Health("ready"))

    async def metrics(_: web.Request) -> web.Response:
        """Metrics in Prometheus's text format."""
        text = await asyncio.to_thread(generate_latest, measured.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def overview(request: web.Request) -> web.Response:
        """The dashboard's figures and curves."""
        try:
            after = int(request.query.get("after", 0))
        except ValueError as error:
            raise HttpError(400, "`after` must be a whole number") from error
        if request.query.get("process", process) != process:
            after = 0
        points = [point for point in measured.points.copy() if point.at_ms > after]
        figures = measured.status, measured.age_s, backend.unready(), points
        return reply(
            Readings(*figures, process, int(settings.session_timeout), int(settings.window))
        )

    malformed = {400: "`after` is malformed."}
    return [
        Operation(PROBES[0], live, Health, public=True),
        Operation(PROBES[1], ready, Health, refusals={503: "Not yet, and why."}, public=True),
        Operation("/metrics", metrics, None),
        Operation("/overview", overview, Readings, None, [_AFTER, _PROCESS], malformed),
    ]
