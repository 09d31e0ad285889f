"""The JSON messages on the public topics, as `docs/events.md` describes them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_MESSAGE_BYTES = 256 * 1024
MAX_ID_LENGTH = 512
MAX_SLATE = 1000
MAX_VALUES = 256  # in one `attributes`, `context` or `features`, each entry of a list counted
MAX_POSITION = 1_000_000
DAY_MS = 86_400_000

# An integer id means its digits.
Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
# Epoch milliseconds or ISO 8601.
Timestamp = int | float | str
Value = str | bool | int | float | None
Attributes = dict[str, Value | list[Value]]
SequenceName = Literal["clicks", "dislikes", "unclicks"]


def count_values(values: Attributes | None) -> int:
    """What `MAX_VALUES` limits."""
    return sum(len(value) if isinstance(value, list) else 1 for value in (values or {}).values())


def looks_like_seconds(ts: float, now_ms: int) -> bool:
    """As milliseconds it is a few days of January 1970; as seconds, the last ten years."""
    return -DAY_MS < now_ms - 1000 * ts < 3653 * DAY_MS and 1000 * ts > now_ms / 2


class Candidate(Struct, frozen=True, omit_defaults=True, gc=False):
    """An item with `features` that hold for this showing alone, such as a retrieval score.

    `propensity` is the chance with which it took its position. Only `evaluate` reads that.
    """

    item: Id
    features: Attributes | None = None
    propensity: float | None = None

    def __str__(self) -> str:
        return str(self.item)


Entry = Id | Candidate  # of `items`. For each, `str` gives the item's id.


class Impression(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a user was shown: `items` in order, or one `item` at a `position` counted from 0."""

    user: Id
    items: Annotated[list[Entry], Meta(max_length=MAX_SLATE)] | None = None
    item: Id | None = None
    position: Annotated[int, Meta(ge=0, le=MAX_POSITION)] | None = None
    ts: Timestamp | None = None
    id: Id | None = None
    context: Attributes | None = None
    propensity: float | None = None  # of the one `item`


class Feedback(Struct, frozen=True, omit_defaults=True, gc=False):
    """A click or a dislike; its topic says which."""

    user: Id
    item: Id
    ts: Timestamp | None = None
    id: Id | None = None
    impression: Id | None = None


class Action(Struct, frozen=True, omit_defaults=True, gc=False):
    """Feedback of any kind, on the `actions` topic. `undo` takes it back."""

    type: str
    user: Id
    item: Id
    value: float | None = None
    undo: bool | None = False
    ts: Timestamp | None = None
    id: Id | None = None
    impression: Id | None = None


class ItemUpdate(Struct, frozen=True, omit_defaults=True, gc=False):
    """All of an item's attributes, or its removal from every later list."""

    item: Id
    attributes: Attributes | None = None
    removed: bool = False


class UserUpdate(Struct, frozen=True, omit_defaults=True, gc=False):
    """All of a user's attributes."""

    user: Id
    attributes: Attributes | None = None


class Contribution(Struct, frozen=True, omit_defaults=True):
    """What one feature of the wide part adds to the log-odds of a click, and of a dislike.

    `feedback` has the same for each declared kind; for a number, about the log of a factor.
    """

    feature: str
    click: float
    dislike: float
    feedback: dict[str, float] | None = None


class Attended(Struct, frozen=True):
    """An item of the user's history, and its share of the attention paid to its sequence."""

    item: str | None
    sequence: SequenceName
    weight: float


class ScorePart(Struct, frozen=True):
    """What one of the model's inputs adds to a score, `mostly` through that kind of feedback."""

    name: str
    meaning: str
    part: float
    mostly: str


class Explanation(Struct, frozen=True):
    """Why an item has its score, which is that of a `typical` item plus the `reasons`' parts.

    `wide` has the largest linear weights, and `attention` the history items that DFN looked at.
    """

    typical: float
    reasons: list[ScorePart]
    wide: list[Contribution]
    attention: list[Attended]


class ScoredItem(Struct, frozen=True, omit_defaults=True, gc=False):
    """One entry of a list. `score` is its worth, and under an objective may be any number.

    The probabilities are calibrated. `predicted` has each declared kind's chance, or its mean in
    its own unit. An `explored` entry was placed by chance: `propensity` is that of this item here.
    Only an answer to a request can have an `explanation`.
    """

    item: str
    score: float
    p_click: float
    p_dislike: float
    explored: bool = False
    propensity: float | None = None
    predicted: dict[str, float] | None = None
    explanation: Explanation | None = None


class Ranking(Struct, frozen=True, omit_defaults=True):
    """One user's list, best first. `as_of` is the time of the newest event it reflects.

    Where arms are set, `arm` names the one that made it. If that is `external`, your own system
    serves the user, and there are no `items`.
    """

    user: str
    items: list[ScoredItem]
    model_version: int
    as_of: int
    arm: str | None = None
    external: bool = False


class ItemStats(Struct, frozen=True, rename={"frequency_class": "class"}):
    """An item's decayed click count, and which side of the stream's cut it is on."""

    item: str
    frequency: float
    frequency_class: Literal["high", "low"]


class DeadLetter(Struct, frozen=True):
    """A record that could not be used, where it stands, and how it begins."""

    reason: str
    topic: str
    partition: int
    offset: int
    excerpt: str
