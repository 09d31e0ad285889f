"""Which of the actions that are read again after a restart are dead letters already.

An action is judged by the declared kinds, and a restart may change those. Without this record, one
that was waiting in the merge would then count twice, or never.
"""

from aiokafka import ConsumerRecord

from freshrank.schema.decoding import decode_disliked
from freshrank.schema.event_batches import decode_events
from freshrank.schema.events import ACTION
from freshrank.schema.heads import BUILT_IN, Heads, heads_with
from freshrank.streams.worker.offsets import CommittedOffsets, Judged


class JudgedActions:
    """The kinds under which a partition's earlier owners judged the actions not yet applied."""

    def __init__(self, committed: CommittedOffsets, heads: Heads) -> None:
        checked = committed.checked.get(ACTION, 0)  # which falls if the topic is replaced
        self._earlier = [(min(stop, checked), kinds) for stop, kinds in committed.judged]
        self._kinds = dict(heads[len(BUILT_IN) :])

    def sift(
        self, records: list[ConsumerRecord], now_ms: int
    ) -> tuple[list[ConsumerRecord], set[int]]:
        """The records to go on with, and the offsets of those that have been refused before.

        Of those, only the dislikes go on, since they still block.
        """
        refused: set[int] = set()
        for stop, kinds in self._earlier:
            if seen := [one for one in records if one.offset < stop]:
                decoded = decode_events(ACTION, seen, now_ms, heads_with(kinds))
                refused.update(one.offset for one, _ in decoded.refused)
        kept = [r for r in records if r.offset not in refused or decode_disliked(r.value, ACTION)]
        return kept, refused

    def to_commit(self, applied: int, read: int) -> list[Judged]:
        """Given the first offsets that have not been applied, and not been read."""
        read = max([read, *(stop for stop, kinds in self._earlier if kinds == self._kinds)])
        others = [(stop, kinds) for stop, kinds in self._earlier if kinds != self._kinds]
        return [(stop, kinds) for stop, kinds in (*others, (read, self._kinds)) if stop > applied]
