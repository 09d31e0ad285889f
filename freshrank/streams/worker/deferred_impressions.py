"""Hands each fetch to its partitions' inputs, and lets impressions wait while feedback flows.

Reading a slice costs about the same for one record as for twenty. An impression's list waits half
a second anyway, so clicks need not wait in every round while a few impressions are read.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from aiokafka import TopicPartition

from freshrank.runtime.executor import FEW_RECORDS
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.worker.partition_task import PartitionTask

WAIT_S = 0.15
_READ_IN_A_ROUND = 2  # slices that have waited so long; any others wait as long again at most


class _Deferred(NamedTuple):
    task: PartitionTask
    fetched: Slice  # of several fetches
    first_at: float
    last_at: float


class DeferredImpressions:
    """Impressions that have been fetched and not read. It changes only in the worker's executor.

    A partition's are read before any other event of one of their users, and must be read before
    it commits or answers a request.
    """

    def __init__(self) -> None:
        self._deferred: dict[TopicPartition, _Deferred] = {}

    def wanted(self, task: PartitionTask) -> dict[TopicPartition, int]:
        """What to fetch next for that task."""
        wanted = task.inputs.wanted()
        for tp, one in self._deferred.items():
            if one.task is task and wanted.get(tp) == one.fetched.start:
                wanted[tp] = one.fetched.end
        return wanted

    def read(
        self, bundle: Bundle, tasks: Mapping[int, PartitionTask], topics: Container[str]
    ) -> None:
        """Read the bundle, but for what can wait of `topics`, which are those of impressions."""
        now, users = bundle.fetched_at, set[bytes | None]()
        self._deferred = {
            tp: one for tp, one in self._deferred.items() if one.task is tasks.get(tp.partition)
        }
        slices = {tp: one for tp, one in bundle.slices.items() if tp.partition in tasks}
        others = {tp: one for tp, one in slices.items() if tp.topic not in topics}
        for tp, fetched in slices.items():
            if tp in others:
                users.update(record.key for record in fetched.records)
            else:
                self._defer(tp, tasks[tp.partition], fetched, now)
        due = [tp for tp, one in self._deferred.items() if now - one.first_at >= WAIT_S]
        urgent = [tp for tp, one in self._deferred.items() if not _can_wait(one, users, now)]
        self._read({*urgent, *due[:_READ_IN_A_ROUND]})
        for tp, fetched in others.items():
            tasks[tp.partition].inputs.read(tp.topic, fetched, now)

    def read_for(self, task: PartitionTask) -> None:
        self._read([tp for tp, one in self._deferred.items() if one.task is task])

    def _defer(self, tp: TopicPartition, task: PartitionTask, fetched: Slice, now: float) -> None:
        first_at = now
        if earlier := self._deferred.get(tp):
            if earlier.fetched.end != fetched.start:
                self._read([tp])
            else:
                records, first_at = earlier.fetched.records + fetched.records, earlier.first_at
                fetched = fetched._replace(start=earlier.fetched.start, records=records)
        self._deferred[tp] = _Deferred(task, fetched, first_at, now)

    def _read(self, partitions: Iterable[TopicPartition]) -> None:
        for tp in partitions:
            task, fetched, _, last_at = self._deferred.pop(tp)
            task.inputs.read(tp.topic, fetched, last_at)


def _can_wait(one: _Deferred, users: set[bytes | None], now: float) -> bool:
    """Only for the events of other `users`, and only at the end of the topic."""
    records = one.fetched.records
    is_live = one.fetched.at_end and 0 < len(records) < FEW_RECORDS
    if not (is_live and users) or None in users or now - one.first_at >= 2 * WAIT_S:
        return False
    return all(record.key is not None and record.key not in users for record in records)
