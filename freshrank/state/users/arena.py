"""Users' records side by side in one array of words, where kernels change them in place."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record
from freshrank.kernels.jit import copy, inlined, kernel, prefetch
from freshrank.state.users.record import HEAD, HEAD_WORDS, User, pack, packed_size

# Where a record lies, and how many words it may grow to there.
EXTENT = np.dtype([("user", "<i8"), ("start", "<i8"), ("size", "<i8"), ("room", "<i8")])

_LINE_WORDS, _PREFETCHED_WORDS = 8, 256  # the processor follows a longer record by itself


class Arena:
    """One growing array of [n] int64 words that holds many records.

    A record that outgrows its extent moves to `end`, and leaves a gap until `compact`.
    """

    def __init__(self, room: int) -> None:
        self.end = 0
        self._adopt(np.empty(room + HEAD_WORDS, np.int64))  # untouched pages cost nothing

    def reserve(self, words: int) -> None:
        """Make sure that records of this many words in all can move to the end."""
        needed = self.end + 2 * words
        if needed > len(self.words):
            grown = np.empty(2 * needed, np.int64)
            grown[: self.end] = self.words[: self.end]
            self._adopt(grown)

    def append(self, records: Ragged) -> Array:
        """Return where each starts, as [records] offsets into `words`."""
        self.reserve(len(records.values))
        start, self.end = self.end, self.end + len(records.values)
        self.words[start : self.end] = records.values
        return start + records.starts[:-1]

    def read(self, extents: Array) -> Ragged:
        return Ragged(*_read(self.words, extents))

    def read_bytes(self, extents: Array) -> list[bytes]:
        raw, starts = self.words.data.cast("B"), 8 * extents["start"]
        spans = zip(starts.tolist(), (starts + 8 * extents["size"]).tolist(), strict=True)
        return [raw[start:stop].tobytes() for start, stop in spans]

    def compact(self, extents: Array) -> None:
        """Keep these records alone, end to end, and update their extents."""
        self.end = _compact(self.words, extents, np.argsort(extents["start"]))

    def _adopt(self, words: Array) -> None:
        self.words = words
        # These overlap, so that `heads[start]` is the head of the record that starts there.
        self.heads: Array = np.ndarray(len(words) - HEAD_WORDS + 1, HEAD, words, strides=8)


@inlined
def put(user: User, extent: Record, words: Array, end: int) -> int:
    """Write the record to its extent, or move that to `end`. Return the new end."""
    size = packed_size(user)
    if size > extent.room:
        # Spare room is only for those who have grown before: many users never come back.
        extent.start, extent.room = end, size + (size // 2 if extent.size else 0)
        end += extent.room
    extent.size = size
    pack(user, words, extent.start)
    return end


@inlined
def expect(words: Array, extent: Record) -> None:
    """Start to load a record that will soon be read."""
    for offset in range(0, min(extent.size, _PREFETCHED_WORDS), _LINE_WORDS):
        prefetch(words, extent.start + offset)


@kernel
def _read(words: Array, extents: Array) -> tuple[Array, Array]:
    starts = np.zeros(len(extents) + 1, np.int64)
    for row in range(len(extents)):
        starts[row + 1] = starts[row] + extents[row].size
    values = np.empty(starts[-1], np.int64)
    for row in range(len(extents)):
        copy(words, extents[row].start, values, starts[row], extents[row].size)
    return starts, values


@kernel
def _compact(words: Array, extents: Array, by_start: Array) -> int:
    end = 0
    for row in by_start:
        extent = extents[row]
        copy(words, extent.start, words, end, extent.size)
        extent.start = end
        end += extent.room
    return end
