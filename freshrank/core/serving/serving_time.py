"""The time at which a worker serves: the stream's, carried on by wall time while it is quiet."""

import msgspec

from freshrank.schema.events import BEGINNING

# Questions that follow each other this closely get the same answer, for at most so long.
_BURST_GAP_MS, _MAX_BURST_MS = 500, 5000


class Anchor(msgspec.Struct):
    """Ties the stream's time to the wall's. It is stored, so that downtime counts as quiet."""

    stream_ms: int = BEGINNING  # the newest event that has been read
    wall_ms: int = 0  # when Kafka received it


class ServingTime:
    """The clock by which a worker makes lists and answers requests.

    For live traffic this is the wall time. For an old log it goes on from the log's end.
    """

    def __init__(self, anchor: Anchor, clock: int, wall_ms: int) -> None:
        if anchor.stream_ms < clock:  # as after a warm start
            anchor.stream_ms, anchor.wall_ms = clock, wall_ms
        self._anchor = anchor
        self._burst_began_ms = self._asked_ms = BEGINNING

    def note(self, newest_ms: int, received_ms: int) -> None:
        """After a fetch whose last record Kafka received then. Late events move nothing."""
        anchor = self._anchor
        if newest_ms != anchor.stream_ms:
            anchor.stream_ms, anchor.wall_ms = newest_ms, received_ms
            self._asked_ms = BEGINNING

    def now_ms(self, wall_ms: int) -> int:
        if self._anchor.stream_ms == BEGINNING:
            return BEGINNING
        has_paused = wall_ms - self._asked_ms > _BURST_GAP_MS
        if has_paused or wall_ms - self._burst_began_ms > _MAX_BURST_MS:
            self._burst_began_ms = wall_ms
        self._asked_ms = wall_ms
        return self._anchor.stream_ms + max(self._burst_began_ms - self._anchor.wall_ms, 0)
