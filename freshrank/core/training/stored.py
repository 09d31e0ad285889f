"""A trainer's state at rest, wherever it was read from."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from freshrank.core.fingerprint import Fingerprint
from freshrank.core.training.progress import Tally
from freshrank.core.training.roster import Roster
from freshrank.errors import FreshrankError
from freshrank.kernels.tables import Snapshot


class UnreadableError(FreshrankError):
    """This stored state is missing or damaged; another may still serve."""


class Stored(NamedTuple):
    """A trainer's state, as a checkpoint or the published versions hold it."""

    fingerprint: Fingerprint
    tally: Tally
    rows: Snapshot
    version: int
    roster: Roster = Roster()


class Earlier(NamedTuple):
    """An older state, which is read only if a part of it is wanted."""

    fingerprint: Fingerprint
    read: Callable[[], Stored]
    rankers: Collection[str] = ()  # the keys of its arms' sound ones


def last_readable(earlier: Sequence[Earlier]) -> Stored | None:
    for one in reversed(earlier):
        with suppress(UnreadableError):
            return one.read()
    return None


def learned_by(part: str, tally: Tally) -> int:
    """The impressions that this part of the model has learned itself."""
    return tally.learned.impressions - tally.began_at.get(part, 0)
