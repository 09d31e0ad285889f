"""Where on `examples` the impressions that are still open were shown."""

from collections import deque
from collections.abc import Sequence

from freshrank.core.training.progress import Cursor
from freshrank.kernels.columns import Array
from freshrank.schema.examples import SERIAL_BITS, Examples, Step
from freshrank.streams.topics.trainer_report import ReadPosition


class Openings:
    """The offset and highest serial of each batch, from the oldest with an open impression."""

    def __init__(self, position: ReadPosition, open_serials: Array) -> None:
        self._batches: list[deque[tuple[int, int]]] = [deque() for _ in position.cursors]
        for partition, offset in enumerate(position.opened):
            self._note(partition, offset, _of(partition, open_serials))

    def note(self, partition: int, offset: int, examples: Examples) -> None:
        steps = examples.steps
        self._note(partition, offset, steps["serial"][steps["kind"] == Step.SHOWN])

    def position(self, cursors: Sequence[Cursor], open_serials: Array) -> ReadPosition:
        opened = []
        for partition, (cursor, batches) in enumerate(zip(cursors, self._batches, strict=True)):
            own = _of(partition, open_serials)
            oldest = int(own.min()) if len(own) else (partition + 1) << SERIAL_BITS
            while batches and batches[0][0] < cursor.offset and batches[0][1] < oldest:
                batches.popleft()
            opened.append(min(batches[0][0], cursor.offset) if batches else cursor.offset)
        return ReadPosition(list(cursors), opened)

    def _note(self, partition: int, offset: int, serials: Array) -> None:
        if len(serials):
            self._batches[partition].append((offset, int(serials.max())))


def _of(partition: int, serials: Array) -> Array:
    return serials.compress(serials >> SERIAL_BITS == partition)
