"""What can be asked about a user or an item, and the answers. The OpenAPI page shows these."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from freshrank.messages import MAX_SLATE, Attributes, Entry, Id, ScoredItem
from freshrank.schema.calls import check_features

MAX_EXPLAINED = 50  # entries of one answer
MAX_K = 500
MAX_EXCLUDED = 5000
DEFAULT_SIMILAR = 10

Reason = Literal["disliked", "removed", "clicked", "repeated", "where", "max_age", "max_per"]


class Rank(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Order these items for this user, under the rules and objective of a `surface`.

    Without `context`, the user's latest one is used.
    """

    user: Id
    items: Annotated[list[Entry], Meta(max_length=MAX_SLATE)]
    context: Attributes | None = None
    surface: str | None = None

    def __post_init__(self) -> None:
        check_features(self.items)


class Recommend(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Make this user a list of `k` of freshrank's own candidates, for a `surface`.

    `where` is one more rule, beside the surface's. With an `anchor`, the list is of items that are
    related to that one. For a next page, put all that you have served in `exclude`.
    """

    user: Id
    k: Annotated[int, Meta(ge=1, le=MAX_K)] | None = None
    surface: str | None = None
    context: Attributes | None = None
    anchor: Id | None = None
    where: str | None = None
    exclude: Annotated[list[Id], Meta(max_length=MAX_EXCLUDED)] | None = None


class Inspect(Struct, frozen=True):
    """Describe this user."""

    user: Id


class FindSimilar(Struct, frozen=True):
    """Find the items that are most like this one, among those that the rules allow anyone."""

    item: Id
    k: Annotated[int, Meta(ge=1)] = DEFAULT_SIMILAR
    surface: str | None = None
    where: str | None = None


AboutUser = Rank | Recommend | Inspect
Question = AboutUser | FindSimilar


class Dropped(Struct, frozen=True):
    """A candidate that must not be shown, and the first rule that it breaks."""

    item: str
    reason: Reason


class Ranked(Struct, frozen=True, omit_defaults=True):
    """A list, best first. `as_of` is the newest event it reflects; null for an unknown user.

    Where arms are set, `arm` names the one that made it. If that is `external`, your own system
    serves the user, and there are no `items`.
    """

    user: str
    items: list[ScoredItem]
    model_version: int
    as_of: int | None
    dropped: list[Dropped] = []
    arm: str | None = None
    external: bool = False


class SequenceEntry(Struct, frozen=True):
    """One event of a user's sequence.

    `age_s` counts back from `as_of`. `item` is null if its name is no longer kept.
    """

    item: str | None
    age_s: float


class UserState(Struct, frozen=True, omit_defaults=True, rename={"user_class": "class"}):
    """What the models see of a user. Each sequence has its newest event first.

    `interval_variance` is that of the gaps between clicks, in square seconds; null before the
    fourth click. Where arms are set, `arm` names the user's.
    """

    user: str
    as_of: int | None
    clicks: list[SequenceEntry]
    dislikes: list[SequenceEntry]
    unclicks: list[SequenceEntry]
    interval_variance: float | None
    user_class: Literal["uniform", "non_uniform"]
    blocked_items: int
    arm: str | None = None


class UserArm(Struct, frozen=True):
    """A user's arm, which is `control` without arms. Your own system serves an `external` one."""

    user: str
    arm: str
    external: bool


class SimilarItem(Struct, frozen=True):
    """An item that is like another, and how much: 1 at most."""

    item: str
    similarity: float


class SimilarItems(Struct, frozen=True, omit_defaults=True):
    """The items that are most like `item`, the nearest first.

    Where arms are set, `arm` names the one whose rules they keep.
    """

    item: str
    items: list[SimilarItem]
    model_version: int
    arm: str | None = None


Answer = Ranked | UserState | SimilarItems
