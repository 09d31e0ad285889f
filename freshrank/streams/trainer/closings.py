"""When the windows that the trainer learns were closed: the start of the second freshness clock."""

from collections import defaultdict, deque
from collections.abc import Sequence

from aiokafka import ConsumerRecord

from freshrank.core.training.progress import Cursor
from freshrank.schema.examples import Examples, Step


class Closings:
    """The Kafka timestamps of the batches with labels that wait in the backlog."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)

    def note(self, record: ConsumerRecord, examples: Examples) -> None:
        kinds = examples.steps["kind"]
        if ((kinds == Step.CLOSED) | (kinds == Step.CLOSED_EARLY)).any():
            self._waiting[record.partition].append((record.offset, record.timestamp))

    def pop_oldest_ms(self, cursors: Sequence[Cursor]) -> int | None:
        """The Kafka timestamp of the oldest batch that learning has reached since the last call."""
        times = []
        for partition, waiting in self._waiting.items():
            cursor = cursors[partition]
            while waiting and (waiting[0][0], 0) < (cursor.offset, cursor.steps):
                times.append(waiting.popleft()[1])
        return min(times, default=None)
