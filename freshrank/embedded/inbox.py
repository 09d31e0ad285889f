"""The events that have been sent one at a time, and not yet applied."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from freshrank.core.joining.merge import in_order
from freshrank.errors import FreshrankError, InvalidEventError
from freshrank.kernels.columns import concat, take
from freshrank.messages import Action, Impression
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.decoding import BadRecordError, UserEvent, checked
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import ACTION, IMPRESSION, NEVER, Events
from freshrank.schema.heads import BUILT_IN, Heads

MAX_WAITING = 2_000_000  # shown items and feedback
BATCH_EVENTS = 32_768
_RECEIVED_MS = NEVER >> 1  # no event is refused for lying ahead: only the caller's time counts


class Waiting(msgspec.Struct):
    """Messages in the order of their sending, each with its time in epoch milliseconds."""

    impressions: list[Impression] = []
    actions: list[Action] = []  # clicks and dislikes too


class Inbox:
    """A buffer that takes messages in any order, and gives them back in that of their times."""

    def __init__(self, heads: Heads, declared: Declared = UNDECLARED) -> None:
        self.waiting = Waiting()
        self.rows = 0
        self.newest_ms = 0
        self._heads, self._declared = heads, declared

    def add(self, message: Impression | Action) -> None:
        """Refuses now what a worker would make a dead letter. The message has its time."""
        try:
            message = checked(message, _RECEIVED_MS, self._heads, self._declared)
        except BadRecordError as error:
            raise InvalidEventError(f"not a valid event: {error}") from None
        rows = len(message.items) if isinstance(message, Impression) and message.items else 1
        if self.rows + rows > MAX_WAITING:
            raise FreshrankError(
                f"{self.rows:,} events already wait to be applied, which is the most that can; "
                "call advance(), and then send this one again"
            )
        if isinstance(message, Impression):
            self.waiting.impressions.append(message)
        else:
            self.waiting.actions.append(message)
        assert isinstance(message.ts, int)
        self.rows += rows
        self.newest_ms = max(message.ts, self.newest_ms)

    def restore(self, waiting: Waiting) -> int:
        """Return how many actions are left out, as their kind has been removed or changed."""
        for impression in waiting.impressions:
            self.add(impression)
        unknown = 0
        for action in waiting.actions:
            try:
                self.add(action)
            except InvalidEventError:
                unknown += 1
        return unknown

    def pop(self) -> Iterator[Events]:
        """All of them, in batches that keep the events of one instant together."""
        shown = as_events(IMPRESSION, self.waiting.impressions, declared=self._declared)
        events = concat([shown, as_events(ACTION, self.waiting.actions, self._heads)])
        self.waiting, self.rows, self.newest_ms = Waiting(), 0, 0
        events.rows["at"] = events.rows["ts"]
        events = in_order([events])
        times, start = events.rows["ts"].copy(), 0
        while start < len(times):
            stop = times.searchsorted(times[start : start + BATCH_EVENTS][-1], side="right")
            yield take(events, np.arange(start, stop))
            start = int(stop)


def as_events(
    kind: int,
    messages: Iterable[UserEvent],
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Events:
    """Messages of one kind as columns. Each must have its time."""
    listed = list(messages)
    return to_events(
        kind, listed, range(len(listed)), [_RECEIVED_MS] * len(listed), heads, declared
    )
