"""Names the stalls that lie upstream of a reader: in the log once, and in each of its reports."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from freshrank.config import Settings
from freshrank.streams.kafka.fetching import Slice

_SILENCE_FACTOR = 3  # in a backlog, a partition may wait a good while for its turn
_MAX_NAMED = 20
_log = logging.getLogger(__name__)


@dataclass
class _Wait:
    offset: int
    since: float
    lasted_s: float = 0.0  # as of the last fetch, so that a slow reader does not blame Kafka
    is_transaction: bool = False
    is_named: bool = False


class UpstreamStalls:
    """A reader's list of the partitions and topics that hold it up.

    A partition stalls when it neither moves nor ends for a `session_timeout`.

    `meanwhile` is the sentence that says what the reader does about an open transaction.
    """

    def __init__(self, settings: Settings, meanwhile: str) -> None:
        self._patience_s = settings.session_timeout.seconds
        self._meanwhile = meanwhile
        self._waits: dict[tuple[str, int], _Wait] = {}
        self._missing: list[str] = []
        self.lasting: list[str] = []  # sentences that hold for as long as this reader lives

    def note(self, tp: tuple[str, int], fetched: Slice, now: float) -> None:
        """Note one fetch, even an empty one."""
        if fetched.at_end or fetched.end != fetched.start:
            if (ended := self._waits.pop(tp, None)) and ended.is_named:
                _log.info("Partition %d of %s flows again.", tp[1], tp[0])
            return
        wait = self._waits.setdefault(tp, _Wait(fetched.end, now))
        wait.lasted_s = now - wait.since
        wait.is_transaction |= fetched.behind_open_transaction
        patience_s = self._patience_s * (1 if wait.is_transaction else _SILENCE_FACTOR)
        if wait.lasted_s >= patience_s and not wait.is_named:
            wait.is_named = True
            _log.error("%s", self._sentence(tp, wait))

    def note_missing(self, topics: Iterable[str]) -> None:
        for topic in sorted(set(topics) - set(self._missing)):
            self._missing.append(topic)
            self._waits = {tp: one for tp, one in self._waits.items() if tp[0] != topic}
            _log.error("%s", _absence(topic))

    def is_behind_transaction(self, tp: tuple[str, int]) -> bool:
        """Whether an open transaction has held it up for long enough to be named."""
        wait = self._waits.get(tp)
        return wait is not None and wait.is_named and wait.is_transaction

    def sentences(self) -> list[str]:
        named = [self._sentence(tp, one) for tp, one in self._waits.items() if one.is_named]
        return [*self.lasting, *map(_absence, self._missing), *named][:_MAX_NAMED]

    def _sentence(self, tp: tuple[str, int], wait: _Wait) -> str:
        where = f"{tp[0]} partition {tp[1]} at offset {wait.offset} for {wait.lasted_s:.0f} s"
        if wait.is_transaction:
            return (
                f"A producer's open transaction has held up {where}, and all that came after. "
                f"{self._meanwhile} Have that producer commit or abort."
            )
        return f"Kafka has delivered nothing of {where}. Learning waits; check its leader."


def _absence(topic: str) -> str:
    return (
        f"The topic {topic} does not exist, or this login may not read it. The other inputs go on; "
        "once it is created again, it is read from its start."
    )
