"""Finds what a partition's changelog has lost at either end, mends what it can, and says so.

The witness is the partition's last report on `control`, which was committed with the changelog.
"""

import asyncio
from collections.abc import Iterable

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.joining.partition import PROGRESS_KEY, stored_progress
from freshrank.errors import FreshrankError
from freshrank.schema.formats import USERS
from freshrank.state.deltas import BROKEN_KEY, CHAIN_PREFIX, DELTA_PREFIX, forget_chains
from freshrank.state.store import FORMAT_KEY, Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.record import HEAD
from freshrank.streams.kafka.admin import Identity
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from freshrank.streams.topics.control import Control, partition_key
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import PartitionReport, announce, now_ms
from freshrank.streams.worker.changelog import POSITION_KEY, Restored
from freshrank.streams.worker.erasure import SCRUBBED_KEY
from freshrank.streams.worker.offsets import COPY, OFFSETS_KEY, CommittedOffsets, kinds_by_topic

_KEYS_AT_ONCE = 1000
_LOCAL_KEYS = POSITION_KEY, SCRUBBED_KEY, FORMAT_KEY, BROKEN_KEY, CHAIN_PREFIX


async def repair(
    settings: Settings,
    restored: Restored,
    report: PartitionReport | None,
    topics: Topics,
    number: int,
    writer: TransactionalProducer,
) -> CommittedOffsets:
    """The offsets to go on from. They, and `store.uncommitted`, go out with the next commit."""
    store, held, read_from, was_ahead = restored
    committed = CommittedOffsets.of(store, topics.changelog)
    where = f"{topics.changelog} partition {number}"
    is_cut = held.start > committed.whole_from
    if is_cut or store.get(BROKEN_KEY):
        if report and not store.get(OFFSETS_KEY):
            committed = _offsets_from(report, topics)
        had, has = await asyncio.to_thread(_recount, store, report, number)
        outcome = f"All {has:,} users were recovered."
        if has < had:
            outcome = f"{had - has:,} of its {had:,} users are lost, with their dislikes."
        if not is_cut or 0 < read_from < held.start - 1:  # a commit's marker follows its records
            outcome += " Some may be out of date: repeat any recent `forget`."
        announce(
            committed.notices,
            f"Records before offset {held.start} were deleted from {where}. {outcome} Give the "
            "topic cleanup.policy=compact, and never delete from it."
            if is_cut
            else f"{where} has lost records that later ones build on. {outcome} Check for an "
            "unclean leader election or a restored broker.",
        )
        await write_again(settings, store, topics.changelog, number, writer)
        await asyncio.to_thread(forget_chains, store)
        committed.whole_from = held.stop
    if was_ahead or (report and report.commits > committed.commits):
        announce(
            committed.notices,
            f"{where} has lost its last commits, and ends at offset {held.stop}. The users' state "
            "is rebuilt from what it holds and from the inputs, whose events since then may be "
            "learned twice. Check for an unclean leader election or a restored broker.",
        )
        committed.rewound_ms, committed.commits = now_ms(), report.commits if report else 0
    return committed


async def last_report(settings: Settings, topic: str, number: int) -> PartitionReport | None:
    """Or an earlier one, if another worker's transaction is open. That can only hide a loss."""
    found = Control()
    async with TopicReader(settings, topic) as reader:
        async for records in reader.catch_up():
            for record in records:
                found.note(topic, record.key, record.value)
    return found.partitions.get(partition_key(number))


def require_same_changelog(layout: Layout, found: Identity | None) -> None:
    """A local store may then be the only copy, so it is left as it is."""
    if found is None:  # or else this broker has only just started
        raise KafkaUnavailableError(f"the topic {layout.topics.changelog} does not exist")
    if found.id not in (None, layout.deployment):
        raise FreshrankError(
            f"the topic {layout.topics.changelog}, which held the users' state, was re-created. "
            "Restore Kafka from a backup, or start with an empty --state to rebuild the state "
            "from what the inputs still hold"
        )


def _offsets_from(report: PartitionReport, topics: Topics) -> CommittedOffsets:
    """Or else the inputs would be read, and counted, from their start again."""
    sources = kinds_by_topic(topics.rekeyed() if report.handover else topics)
    native = {} if report.handover else {kind: name for name, kind in sources.items()}
    if not report.handover:
        sources |= {name: COPY + kind for name, kind in kinds_by_topic(topics.rekeyed()).items()}
    applied, checked = (
        {source: offsets[name] for name, source in sources.items() if name in offsets}
        for offsets in (report.offsets, report.offsets | report.checked)
    )
    return CommittedOffsets(
        USERS.version,
        applied=applied,
        checked=checked,
        topics=native,
        copying=report.copying,
        dead_letters=report.dead_letters,
        expired=report.skipped.get("expired", 0),
        handover=report.handover,
        notices=report.notices,
        commits=report.commits,
    )


def _recount(store: Store, report: PartitionReport | None, number: int) -> tuple[int, int]:
    """How many users there should be, and how many there are. The counts become the latter."""
    progress = stored_progress(store, number)
    if report and not store.get(PROGRESS_KEY):
        progress.users = report.users
        progress.next_serial = max(progress.next_serial, report.next_serial)
        progress.clock = progress.clock if report.clock is None else report.clock
        progress.skipped = {why: n for why, n in report.skipped.items() if why != "expired"}
        progress.joined, progress.unjoined = report.joined, dict(report.unjoined)
    raw = b"".join(record[: HEAD.itemsize] for _, record in store.committed_items(USER_PREFIX))
    had, heads = progress.users, np.frombuffer(raw, HEAD)
    progress.users, progress.uniform_users = len(heads), int(np.count_nonzero(heads["classes"] & 1))
    store.uncommitted[PROGRESS_KEY] = msgspec.msgpack.encode(progress)
    return had, len(heads)


async def write_again(
    settings: Settings, store: Store, changelog: str, number: int, writer: TransactionalProducer
) -> None:
    """Make the changelog hold what the store has flushed, whole. Doing it twice does no harm.

    `deltas.forget_chains` must follow.
    """

    async def send(records: Iterable[tuple[bytes, bytes | None]]) -> None:
        if outgoing := [Outgoing(changelog, key, value, number) for key, value in records]:
            await writer.commit(outgoing, {})

    start = b""
    while page := store.page(b"", start, _KEYS_AT_ONCE):
        await send(item for item in page if not item[0].startswith(_LOCAL_KEYS))
        start = page[-1][0] + b"\0"
    # Only the topic knows which deltas, and which erased users, the loss has left in it.
    async with TopicReader(settings, changelog, {number: 0}) as reader:
        async for records in reader.catch_up(past_open_transactions=True):
            keys = {one.key for one in records if one.value is not None}
            doubtful = [key for key in keys if key.startswith((DELTA_PREFIX, USER_PREFIX))]
            await send((key, None) for key in sorted({*doubtful} - {*store.committed(doubtful)}))
