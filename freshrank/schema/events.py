"""Events as columns. From here on, an id is its 64-bit key and an attribute is a token."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from freshrank.kernels.columns import Array, Ragged
from freshrank.messages import MAX_VALUES, Attributes, Value
from freshrank.schema import content, tokens
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, DISLIKE_HEAD, Head
from freshrank.schema.keys import key_of, keys_of
from freshrank.schema.spelling import normal_name, normal_text
from freshrank.schema.vocabulary import VOCABULARY

# An event's kind. At equal times they apply in this order. Records and offsets store the numbers.
ACTION = -1  # feedback of a declared kind
CLICK, DISLIKE, IMPRESSION, PROFILE = range(4)
BLOCK = 4  # a dislike that cannot be learned, such as a dead letter, and only blocks its item

Side = Literal["item", "user", "context", "candidate"]

MAX_TOKENS = 2 * MAX_VALUES + content.MAX_TOKENS
BEGINNING, NEVER = -(1 << 61), 1 << 61  # times before and after every event

EVENT = np.dtype(
    [
        ("ts", "<i8"),  # when it happened
        ("at", "<i8"),  # the partition's clock when it is applied
        ("offset", "<i8"),  # where it stands in its source
        ("user", "<i8"),
        ("item", "<i8"),
        ("id", "<i8"),  # 0 if it has none; negative if it is known to be no resend
        ("impression", "<i8"),  # the id that feedback names, or 0
        ("position", "<i4"),
        ("slate", "<i2"),  # on a message's first row, how many rows it has; else 0
        ("kind", "<i1"),
        ("undo", "?"),  # whether feedback takes back that of its kind
        ("head", "<i4"),  # for an ACTION, the `Head.key` of its kind; else 0
        ("value", "<f4"),  # for an ACTION of a numeric kind; else 0
    ]
)


class Events(NamedTuple):
    """A batch of events: a row for each shown item, feedback or update of a user's attributes."""

    rows: Array  # [rows] EVENT
    tokens: Ragged  # an impression's context, or a user's attributes
    user_names: Array  # [rows] str
    item_names: Array  # [rows] str
    features: Ragged  # tokens of a shown item's own features

    @staticmethod
    def of(kind: int, users: Sequence[str], items: Sequence[str], ts: ArrayLike) -> "Events":
        """Single-row events with no id, position or tokens."""
        rows = np.zeros(len(users), EVENT)
        rows["kind"], rows["slate"], rows["position"], rows["ts"] = kind, 1, NO_POSITION, ts
        rows["user"], rows["item"] = keys_of(users), keys_of(items)
        names = np.array(users, object), np.array(items, object)
        return Events(rows, Ragged.blank(len(rows)), *names, Ragged.blank(len(rows)))


def kind_and_key(head: Head) -> tuple[int, int]:
    """The columns `kind` and `head` of an event that is feedback of this kind."""
    built_in = {BUILT_IN[CLICK_HEAD]: CLICK, BUILT_IN[DISLIKE_HEAD]: DISLIKE}
    return (built_in[head], 0) if head in built_in else (ACTION, head.key)


NO_EVENTS = Events.of(IMPRESSION, [], [], [])


def tokens_of(side: Side, values: Attributes | None, declared: Declared = UNDECLARED) -> list[int]:
    """Sorted by field name, so that the order of a JSON object's keys means nothing.

    Those of `declared` attributes come last.
    """
    found: list[int] = []
    has_content = False
    for field, value in sorted((values or {}).items()):
        if declared.holds(field):
            has_content = True
            continue
        for one in value if isinstance(value, list) else (value,):
            found += _tokens_of_value(side, field, one)
    del found[2 * MAX_VALUES :]  # the kernels have room for no more
    return (
        found + content.content_tokens(side, values, declared) if values and has_content else found
    )


@lru_cache(maxsize=1 << 14, typed=True)
def _tokens_of_value(side: str, field: str, value: Value) -> tuple[int, ...]:
    """A whole number may be an author's id or a duration, so it is both a category and a number."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ()
    name = f"{side}.{normal_name(field)}"
    if isinstance(value, str | bool):
        text = normal_text(value) if isinstance(value, str) else str(value).lower()
        return (_category(name, text),)
    number = tokens.number(key_of(name), value)
    VOCABULARY.note(number, name)
    if value != int(value):
        return (number,)
    return _category(name, str(int(value))), number


def _category(field: str, text: str) -> int:
    token = tokens.category(key_of(field), key_of(text))
    VOCABULARY.note(token, field, text)
    return token
