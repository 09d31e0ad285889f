"""Which list is wanted, and the reasons why an item may not be in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.messages import Attributes


@dataclass(frozen=True)
class ListRequest:
    """A list of one surface, with whatever a caller adds to that surface's settings."""

    surface: str = DEFAULT_SURFACE
    k: int | None = None  # otherwise the surface's `top_k`
    context: Attributes | None = None  # in place of the user's latest, and over the surface's
    where: str | None = None  # must hold as well as the surface's
    exclude: Sequence[str] = ()  # item ids
    earlier: Sequence[str] = ()  # ids that stand before this list, and count towards `max_per`


DEFAULT = ListRequest()


class Breach(IntEnum):
    """The rule that an entry of a list breaks. Of several, the first is given."""

    NONE = 0
    DISLIKED = 1
    REMOVED = 2
    EXCLUDED = 3
    CLICKED = 4
    REPEATED = 5
    WHERE = 6
    MAX_AGE = 7
    MAX_PER = 8
