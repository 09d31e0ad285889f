"""What can be asked about one user, and the answers. The docstrings go into the OpenAPI page."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from freshrank.messages import MAX_SLATE, Attributes, Id, ScoredItem

MAX_EXPLAINED = 50  # entries of one answer


class Rank(Struct, frozen=True, forbid_unknown_fields=True):
    """Order these items for this user. Without `context`, the user's latest one is used."""

    user: Id
    items: Annotated[list[Id], Meta(max_length=MAX_SLATE)]
    context: Attributes | None = None


class Recommend(Struct, frozen=True):
    """Make this user a list from freshrank's own candidates."""

    user: Id


class Inspect(Struct, frozen=True):
    """Describe this user."""

    user: Id


Question = Rank | Recommend | Inspect


class Dropped(Struct, frozen=True):
    """A candidate that must not be shown."""

    item: str
    reason: Literal["disliked", "removed"]


class Ranked(Struct, frozen=True, omit_defaults=True):
    """A list, best first. `as_of` is the newest event it reflects; null for an unknown user."""

    user: str
    items: list[ScoredItem]
    model_version: int
    as_of: int | None
    dropped: list[Dropped] = []


class SequenceEntry(Struct, frozen=True):
    """One event of a user's sequence.

    `age_s` counts back from `as_of`. `item` is null if its name is no longer kept.
    """

    item: str | None
    age_s: float


class UserState(Struct, frozen=True, rename={"user_class": "class"}):
    """What the models see of a user. Each sequence has its newest event first.

    `interval_variance` is that of the gaps between clicks, in square seconds; null before the
    fourth click.
    """

    user: str
    as_of: int | None
    clicks: list[SequenceEntry]
    dislikes: list[SequenceEntry]
    unclicks: list[SequenceEntry]
    interval_variance: float | None
    user_class: Literal["uniform", "non_uniform"]
    blocked_items: int


Answer = Ranked | UserState
