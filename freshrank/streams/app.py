"""`freshrank run`: the roles of one process, from start to SIGTERM."""

import asyncio
import logging
import signal
import tempfile
from pathlib import Path

from freshrank.config import Settings
from freshrank.core.merge import Merge
from freshrank.embedded import Embedded, as_events
from freshrank.events import CLICK, IMPRESSION
from freshrank.messages import Feedback, Impression
from freshrank.state.folder import claim
from freshrank.streams.faust_driver import Role, run_role
from freshrank.streams.topics import Layout, ensure_topics
from freshrank.streams.trainer import TrainerRole
from freshrank.streams.worker import Worker

_log = logging.getLogger(__name__)


def run(settings: Settings, state: Path) -> None:
    layout = ensure_topics(settings)
    owner = f"the Kafka topic {layout.topics.changelog} with id {layout.deployment}"
    with claim(state, owner) as folder:
        _log.info("Starting (role %s) on %s.", settings.role, settings.kafka)
        _compile_kernels(settings)
        asyncio.run(_serve(settings, layout, folder))
    _log.info("Stopped.")


async def _serve(settings: Settings, layout: Layout, folder: Path) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    roles: list[Role] = []
    if settings.role != "trainer":
        roles.append(Worker(settings, layout, folder))
    if settings.role != "worker":
        roles.append(TrainerRole(settings, layout, folder))

    running = [asyncio.create_task(run_role(role, settings, folder, stop)) for role in roles]
    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    stop.set()  # a role that fails takes the other with it, in good order
    await asyncio.wait(running)
    for task in running:
        task.result()


def _compile_kernels(settings: Settings) -> None:
    """Numba takes a while on a new install. Spend it now, before any user waits for a list."""
    shown = as_events(IMPRESSION, [Impression("user", ["a", "b", "c"], ts=0)])
    clicked = as_events(CLICK, [Feedback("user", "a", ts=1), Feedback("user", "b", ts=2)])
    merge = Merge([IMPRESSION], 0, settings.horizon, 0)
    merge.add(IMPRESSION, shown, at_end=True, now=0)
    with tempfile.TemporaryDirectory() as scratch, Embedded(settings, Path(scratch)) as engine:
        engine.merge_and_apply([merge.release(), clicked], clock=2)
        engine.drain()
        engine.rank(["user"])
