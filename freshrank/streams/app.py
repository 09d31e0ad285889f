"""`freshrank run`: the roles of one process, from start to SIGTERM."""

import asyncio
import gc
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from freshrank.config import Settings
from freshrank.runtime.allocator import keep_trimmed
from freshrank.runtime.metrics import Metrics
from freshrank.state.folder import adopt, claim, holds_replay
from freshrank.streams.admin.warm_start import warm_start
from freshrank.streams.faust_driver import Role, run_role
from freshrank.streams.kafka.waiting import cancel, finish_all
from freshrank.streams.precompile import compile_kernels
from freshrank.streams.process import Process
from freshrank.streams.shutdown import Shutdown
from freshrank.streams.topics.checks import check_topics
from freshrank.streams.topics.control import keep_summarised
from freshrank.streams.topics.intake import require_mapped
from freshrank.streams.topics.layout import Layout, ensure_topics
from freshrank.streams.trainer.role import TrainerRole
from freshrank.streams.worker.role import Worker
from freshrank.web.listening import listen, url_of
from freshrank.web.server import serving

_log = logging.getLogger(__name__)


def run(settings: Settings, state: Path) -> None:
    """Run until a signal or a failure. The process must end after it."""
    shutdown = Shutdown()
    require_mapped(settings)
    layout = ensure_topics(settings)
    check_topics(settings, layout)
    with claim(state, _owner(layout)) as folder, listen(settings) as listener:
        _log.info("Starting (role %s) on %s.", settings.role, settings.kafka)
        with asyncio.Runner() as runner:  # whose end waits for every task and thread
            try:
                runner.run(_serve(settings, layout, folder, listener, shutdown))
            except Exception as failure:
                shutdown.linger(failure)
                raise
    _log.info("Stopped.")


def _owner(layout: Layout) -> str:
    return f"the Kafka topic {layout.topics.changelog} with id {layout.deployment}"


async def _serve(
    settings: Settings, layout: Layout, folder: Path, listener: socket.socket, shutdown: Shutdown
) -> None:
    if settings.http_advertise is None:
        settings = settings.model_copy(update={"http_advertise": url_of(listener)})
    metrics = Metrics(folder)
    process = Process(settings, layout, metrics)
    async with serving(process, settings, listener):
        _log.info("HTTP on %s", url_of(listener))
        if holds_replay(folder):  # first of all, to be ahead of processes started with this one
            await warm_start(settings, layout, folder)
            adopt(folder, _owner(layout))
        summarising = asyncio.create_task(keep_summarised(settings))
        await asyncio.to_thread(compile_kernels, settings)
        if settings.role != "trainer":
            process.roles.append(Worker(settings, layout, folder, metrics))
        if settings.role != "worker":
            process.roles.append(TrainerRole(settings, layout, folder))
        _calm_collector()
        observing = asyncio.create_task(process.observer.run())
        trimming = asyncio.create_task(keep_trimmed())
        try:
            await _run_roles(process.roles, settings, folder, shutdown)
        finally:
            await cancel(observing, summarising, trimming)


async def _run_roles(
    roles: Sequence[Role], settings: Settings, folder: Path, shutdown: Shutdown
) -> None:
    shutdown.expect_roles()
    stop = shutdown.requested
    running = [asyncio.create_task(run_role(role, settings, folder, stop)) for role in roles]
    await stop.wait()
    shutdown.begin()
    await finish_all(running)
    shutdown.linger(None)


def _calm_collector() -> None:
    """A full collection would walk all of torch and Numba, and stop every thread meanwhile. A young
    one does too, for as long as it has objects to look at, so it must not be put off for long."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000, 1, 200)
