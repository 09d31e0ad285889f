"""When a model version is so much better than the last that published lists must be made anew."""

import time

import msgspec

MATURE = 10_000_000  # impressions, beyond which twice as many hardly change a list
_PATIENCE_S = 300  # for a trainer that does not catch up


class Outdated(msgspec.Struct, frozen=True):
    """The last model version that made all earlier lists outdated."""

    below: int = 0  # lists from earlier versions are outdated
    impressions: int = 0  # learned by that version


class Outdating:
    """Decides which model versions outdate the published lists.

    Each costs a list for every user, so they come only as learning doubles.
    """

    def __init__(self, last: Outdated) -> None:
        self.last = last
        self.caught_up = False
        self._forced = False
        self._raised_at = time.monotonic()

    def force(self) -> None:
        self._forced = True

    def is_due(self, impressions: int) -> bool:
        then = self.last.impressions
        if self._forced or impressions > then == 0:
            return True
        has_waited = self.caught_up or time.monotonic() - self._raised_at > _PATIENCE_S
        return has_waited and 0 < then < MATURE and impressions >= 2 * then

    def note(self, version: int, impressions: int) -> Outdated:
        """Call it for each version, with what that has learned."""
        if self.is_due(impressions):
            self.last = Outdated(version, impressions)
            self._forced, self._raised_at = False, time.monotonic()
        elif impressions < self.last.impressions:  # a restart went back to an early checkpoint
            self.last = Outdated(self.last.below, impressions)
        return self.last
