"""Sends any number of bytes in transactions that each stay well within their timeout."""

import time
from collections.abc import Callable, Mapping, Sequence

from aiokafka import TopicPartition

from freshrank.errors import FreshrankError
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, Outgoing, TransactionalProducer
from freshrank.streams.topics.versions import CHUNK_BYTES

_MOST_BYTES = 32 * CHUNK_BYTES
_QUICK = 0.1  # of the timeout
_HOPELESS = 3  # timeouts in a row, at the smallest size


class Pace:
    """How many bytes a transaction may carry. It outlives a producer, to learn from its timeouts.

    A quota lets a burst through before it bites, so the size grows slowly and shrinks fast.
    """

    def __init__(self) -> None:
        self.allowed_bytes = CHUNK_BYTES
        self._most_bytes = _MOST_BYTES
        self._timeouts = 0

    def grow(self) -> None:
        self.allowed_bytes = min(self.allowed_bytes + CHUNK_BYTES, self._most_bytes)

    def shrink(self) -> None:
        self.allowed_bytes = max(self.allowed_bytes // 2, CHUNK_BYTES)

    def note_timeout(self, timeout_s: float) -> None:
        """The next try stays below this size, so that tries cannot go on for ever."""
        self._timeouts += self._most_bytes == CHUNK_BYTES
        if self._timeouts >= _HOPELESS:
            raise FreshrankError(
                f"Kafka has failed {_HOPELESS} times to take {CHUNK_BYTES >> 10} KiB of the model "
                f"within {timeout_s} s. Nothing is lost: raise this login's produce quota or mend "
                "the link, and start again."
            )
        self.shrink()
        self._most_bytes = self.allowed_bytes

    def note_success(self) -> None:
        self._most_bytes, self._timeouts = _MOST_BYTES, 0


class Uploader:
    """Cuts a long run of records into transactions."""

    def __init__(self, producer: TransactionalProducer, timeout_s: float, pace: Pace) -> None:
        self._producer = producer
        self._timeout_s = timeout_s
        self._pace = pace

    async def send(
        self,
        bulk: Sequence[Outgoing],
        closing: Sequence[Outgoing],
        consumed: Mapping[TopicPartition, int],
        meanwhile: Callable[[], list[Outgoing]],
    ) -> dict[str, int]:
        """Return the offset of the first record of `bulk` in each topic that has one partition.

        The last of `bulk` commits together with `closing` and `consumed`. Each transaction before
        that one also carries what `meanwhile` returns.
        """
        firsts: dict[str, int] = {}
        start = 0
        while True:
            stop = self._stop(bulk, start)
            part, is_last, started = bulk[start:stop], stop == len(bulk), time.monotonic()
            records = [*part, *(closing if is_last else meanwhile())]
            ends = await self._commit(records, consumed if is_last else {})
            for topic in {record.topic for record in part} - firsts.keys():
                firsts[topic] = ends[topic] - sum(record.topic == topic for record in records)
            if time.monotonic() - started > _QUICK * self._timeout_s:
                self._pace.shrink()
            elif not is_last:
                self._pace.grow()
            if is_last:
                self._pace.note_success()
                return firsts
            start = stop

    def _stop(self, bulk: Sequence[Outgoing], start: int) -> int:
        size = 0
        for at in range(start, len(bulk)):
            if size >= self._pace.allowed_bytes:
                return at
            size += len(bulk[at].key or b"") + len(bulk[at].value or b"")
        return len(bulk)

    async def _commit(
        self, records: list[Outgoing], consumed: Mapping[TopicPartition, int]
    ) -> dict[str, int]:
        started = time.monotonic()
        try:
            return await self._producer.commit(records, consumed)
        except KAFKA_TROUBLE:
            if time.monotonic() - started > self._timeout_s:
                self._pace.note_timeout(self._timeout_s)
            raise
