"""What can be asked about one user, and the answers. The docstrings go into the OpenAPI page."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from freshrank.messages import MAX_SLATE, Attributes, Id

MAX_EXPLAINED = 50  # entries of one answer

SequenceName = Literal["clicks", "dislikes", "unclicks"]


class Rank(Struct, frozen=True, forbid_unknown_fields=True):
    """Order these items for this user. Without `context`, the user's latest one is used."""

    user: Id
    items: Annotated[list[Id], Meta(max_length=MAX_SLATE)]
    context: Attributes | None = None


class Recommend(Struct, frozen=True):
    user: Id


class Inspect(Struct, frozen=True):
    user: Id


Question = Rank | Recommend | Inspect


class Contribution(Struct, frozen=True):
    """What one feature of the wide part adds to the log-odds of a click, and of a dislike."""

    feature: str
    click: float
    dislike: float


class Attended(Struct, frozen=True):
    """An item of the user's history, and its share of the attention paid to its sequence."""

    item: str | None
    sequence: SequenceName
    weight: float


class Explanation(Struct, frozen=True):
    """The largest wide contributions and, with DFN, the history items most attended to."""

    wide: list[Contribution]
    attention: list[Attended]


class Entry(Struct, frozen=True, omit_defaults=True):
    """As on the `scores` topic: `score` orders the list, and the probabilities are calibrated."""

    item: str
    score: float
    p_click: float
    p_dislike: float
    explored: bool = False
    propensity: float | None = None
    explanation: Explanation | None = None


class Dropped(Struct, frozen=True):
    """A candidate that must not be shown."""

    item: str
    reason: Literal["disliked", "removed"]


class Ranked(Struct, frozen=True, omit_defaults=True):
    """A list, best first. `as_of` is the newest event it reflects; null for an unknown user."""

    user: str
    items: list[Entry]
    model_version: int
    as_of: int | None
    dropped: list[Dropped] = []


class Moment(Struct, frozen=True):
    """`age_s` counts back from `as_of`. `item` is null if its name is no longer kept."""

    item: str | None
    age_s: float


class UserState(Struct, frozen=True, rename={"user_class": "class"}):
    """What the models see of a user. Each sequence has its newest moment first.

    `interval_variance` is that of the gaps between clicks, in square seconds; null before the
    fourth click.
    """

    user: str
    as_of: int | None
    clicks: list[Moment]
    dislikes: list[Moment]
    unclicks: list[Moment]
    interval_variance: float | None
    user_class: Literal["uniform", "non_uniform"]
    blocked_items: int


Answer = Ranked | UserState
