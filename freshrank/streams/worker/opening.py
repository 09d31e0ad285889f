"""Takes over a partition: fences its last owner, restores its state, and finds its offsets."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from freshrank.config import Settings
from freshrank.core.fit.findings import Fit
from freshrank.streams.kafka.admin import Identity, offset_ranges
from freshrank.streams.kafka.topic_watch import TopicWatch
from freshrank.streams.kafka.transactions import TransactionalProducer
from freshrank.streams.topics import control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.worker import changelog, repair
from freshrank.streams.worker.offsets import CommittedOffsets, is_copy, worker_inputs
from freshrank.streams.worker.rekeying import old_router
from freshrank.streams.worker.rekeying.share import sources_of

_TRANSACTION_TIMEOUT_S = 10
_log = logging.getLogger(__name__)


class OutdatedLayoutError(Exception):
    """An input has another shape than the layout says, or there are copies to read."""


class Opened(NamedTuple):
    """What a partition's new owner holds, and must close."""

    writer: TransactionalProducer
    watch: TopicWatch
    identities: dict[str, Identity]  # of the inputs that exist
    restored: changelog.Restored
    committed: CommittedOffsets
    fit: Fit  # as last reported


@asynccontextmanager
async def opening(
    settings: Settings, layout: Layout, number: int, folder: Path
) -> AsyncIterator[Opened]:
    """All stays open after the block, unless that raises."""
    topics, sources = layout.topics, sources_of(settings, layout)
    writer = TransactionalProducer(
        settings, topics.worker_id(number), topics.workers, _TRANSACTION_TIMEOUT_S
    )
    watch = TopicWatch(settings, [*worker_inputs(layout), *sources, topics.changelog])
    store = None
    try:
        await look_at_inputs(watch, layout)
        await writer.fence()
        restored = await changelog.restore(
            settings, topics.changelog, number, folder / f"partition-{number}"
        )
        store = restored.store
        if by := store.get(control.SEED_KEY):
            raise control.WarmStartPendingError(by.decode())
        report = await repair.last_report(settings, topics.control, number)
        committed = await repair.repair(settings, restored, report, topics, number, writer)
        if handover := committed.handover:
            router = await old_router.last_report(settings, layout)
            old_router.take_over(committed, handover, router, number, layout.partitions)
        if report and (dropped := {*report.sources} - {*sources, *worker_inputs(layout)}):
            _log.warning("No longer reading %s: [sources] has changed.", ", ".join(dropped))
        identities = await look_at_inputs(watch, layout)
        fit = report.fit if report else Fit()
        yield Opened(writer, watch, identities, restored, committed, fit)
    except BaseException:
        await writer.close()
        await watch.close()
        if store:
            store.close()
        raise


def reconcile(
    settings: Settings,
    layout: Layout,
    number: int,
    committed: CommittedOffsets,
    found: dict[str, Identity],
) -> None:
    """Fit the offsets to the inputs that were `found`."""
    inputs, keyed = worker_inputs(layout), found.keys() - settings.mapping.topics
    reshaped = {topic for topic in keyed if found[topic].partitions != layout.partitions}
    lacks_copies = not layout.has_copies and any(map(is_copy, committed.applied))
    if lacks_copies or reshaped != layout.reshaped & keyed:
        raise OutdatedLayoutError
    committed.arrange(layout, number)
    wanted = [(topic, number) for topic in inputs.keys() & found]
    for tp, held in (offset_ranges(settings, wanted) if wanted else {}).items():
        committed.reconcile(inputs[tp[0]], tp, found[tp[0]].id, held)
    for source in inputs.values():  # of a topic that is missing, and has never been read
        committed.applied.setdefault(source, 0)


async def look_at_inputs(watch: TopicWatch, layout: Layout) -> dict[str, Identity]:
    """Those that exist now. It raises unless the changelog is still the deployment's."""
    found = await watch.look()
    repair.require_same_changelog(layout, found.pop(layout.topics.changelog, None))
    return found
