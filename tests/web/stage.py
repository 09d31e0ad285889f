"""A real server whose status a test sets, for states that a deployment is slow to reach."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

from msgspec.structs import replace

from freshrank.config import load_settings
from freshrank.runtime.metrics import Metrics
from freshrank.streams.topics.reports import now_ms
from freshrank.web.listening import listen, url_of
from freshrank.web.server import serving
from tests.web.calls import in_background


@contextmanager
def staged(status, folder, port=0, **changes):
    """It reads `status` with the `changes` as an observer would, while `is_reading`."""
    settings, metrics = load_settings(http_port=port), Metrics(folder)
    backend = SimpleNamespace(metrics=metrics, deployment="", unready=lambda: None)
    stage = SimpleNamespace(changes=changes, is_reading=True)

    async def observe():
        async with serving(backend, settings, listener):
            while True:
                now = {"at_ms": now_ms(), "trainer_reported_ms": now_ms(), "simulated": False}
                now["feed"] = replace(status.feed, until_ms=now_ms())
                if stage.is_reading:
                    metrics.record(replace(status, **now | stage.changes))
                await asyncio.sleep(0.3)

    with listen(settings) as listener, in_background(observe()):
        stage.url, stage.port = url_of(listener), listener.getsockname()[1]
        yield stage
