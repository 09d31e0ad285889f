"""A partition's share of the re-keying: what its commits write and report of it."""

import time
from collections.abc import Mapping

from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.streams.kafka.admin import Identity, offset_ranges
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Frontier, PartitionReport
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import CommittedOffsets
from freshrank.streams.worker.rekeying.copier import Copier

_INTERVAL_S = 0.1  # between commits, while copies wait


def sources_of(settings: Settings, layout: Layout) -> list[str]:
    """The topics whose every record is copied."""
    return sorted({*settings.mapping.topics, *layout.reshaped})


class Share:
    """One partition's strays, and its partitions of the sources.

    Of n partitions, each takes every n-th of a source's, from its own number on. That never
    changes, so their offsets can live in its state.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        found: Mapping[str, Identity],
        inputs: Inputs,
    ) -> None:
        self._sources, self._committed = sources_of(settings, layout), committed
        self._inputs = inputs
        self._numbers = {
            topic: range(number, found[topic].partitions, layout.partitions)
            for topic in self._sources
            if topic in found
        }
        inputs.stalls.note_missing({*self._sources} - found.keys())
        wanted = [(topic, n) for topic, numbers in self._numbers.items() for n in numbers]
        held = offset_ranges(settings, wanted) if wanted else {}
        for topic, numbers in self._numbers.items():
            own = {n: held[topic, n] for n in numbers}
            committed.reconcile_source(topic, number, found[topic].id, own)
        where = settings, layout, number, committed, self.offsets(), inputs.merge.clock
        self._copier = Copier(*where) if wanted else None
        self._taken_at = 0.0
        self._frontier: Frontier | None = None  # of all that has been taken
        self._reported: Frontier | None = None

    @property
    def due_ratio(self) -> float:
        """A commit is due at 1 for the sake of its copies."""
        has_copies = self._inputs.has_strays or (self._copier and self._copier.waiting)
        return (time.monotonic() - self._taken_at) / _INTERVAL_S if has_copies else 0

    @property
    def has_news(self) -> bool:
        """Whether another partition may need to hear how far it has come."""
        now, then = self._frontier, self._reported
        if not now or not then:
            return now is not None
        has_moved = (now.through, now.waits_at) != (then.through, then.waits_at)
        return has_moved or self._inputs.frontiers.are_awaited

    def start(self) -> None:
        if self._copier:
            self._copier.start(self._inputs.frontiers)

    async def stop(self) -> None:
        if self._copier:
            await self._copier.stop()

    def check(self, found: Mapping[str, Identity]) -> None:
        """Raise if copying cannot go on, given the topics that exist now."""
        if gone := self._numbers.keys() - found:
            raise KafkaUnavailableError(f"the topic {min(gone)} has been deleted")
        if self._copier:
            self._copier.check()

    def take(self) -> list[Outgoing]:
        """All that has been made of the sources. The inputs must just have released the strays."""
        self._taken_at, self._frontier = time.monotonic(), self._inputs.frontier()
        if not self._copier or not self._frontier:
            return []
        records = self._copier.take()
        self._frontier = Frontier.of_all([self._frontier, self._copier.frontier])
        return records

    def offsets(self) -> dict[TopicPartition, int]:
        """In the sources, of the first records that have not been taken."""
        at = self._committed.copying.offsets
        return {TopicPartition(t, n): at[t][n] for t, own in self._numbers.items() for n in own}

    def describe(self, report: PartitionReport) -> None:
        report.sources, report.copying = self._sources, self._committed.copying
        report.frontier = self._reported = self._frontier
        if copier := self._copier:
            report.waiting_for, report.misfits = copier.waiting_for, copier.misfits
            report.stalls += copier.stalls.sentences()
