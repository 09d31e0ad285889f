"""The `[feedback.NAME]` and `[objective]` settings: what is predicted, and what a list is for."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from pydantic import BaseModel, ConfigDict

from freshrank.schema.heads import BUILT_IN, Heads

MAX_KINDS = 14  # beside clicks and dislikes
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 40
_LARGEST_WEIGHT = 1e100  # so that no score overflows
# Of a list's `predicted`: half of the largest record that a topic takes by default.
_MAX_PREDICTED_BYTES, _BYTES_BESIDE_A_NAME = 500_000, 26
# In a flat log each kind is a column of its name, beside these.
_TAKEN = {"user", "item", "items", "ts", "id", "impression", "position", "context", "type"}
_TAKEN |= {"value", "undo", "score", "feature", "ignore", "slate", "item_key", "user_key"}


class FeedbackKind(BaseModel):
    """A kind of feedback beside clicks and dislikes, such as likes or watch time."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    value: bool = False
    """Whether it is a number, 0 or more, whose mean is predicted. Otherwise it happens or not."""


def check_kinds(kinds: Mapping[str, FeedbackKind], top_k: int) -> None:
    if len(kinds) > MAX_KINDS:
        raise ValueError(f"feedback has {len(kinds)} kinds, and the limit is {MAX_KINDS}")
    for name in kinds:
        if name.removesuffix("s") in (head.name for head in BUILT_IN):
            raise ValueError(f"feedback.{name} is always learned; remove that table")
        if name in _TAKEN:
            raise ValueError(f"feedback.{name} has the name of an event's field; choose another")
        if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
            raise ValueError(
                f"{name!r} cannot name a kind of feedback; use up to {_LONGEST_NAME} small "
                "letters, digits and single underscores, as in watch_ms"
            )
    size = sum(len(name) + _BYTES_BESIDE_A_NAME for name in kinds)
    if top_k * size > _MAX_PREDICTED_BYTES:
        raise ValueError(
            f"a list of top_k ({top_k}) entries with these kinds of feedback might not fit a Kafka "
            f"record; lower top_k to {_MAX_PREDICTED_BYTES // size}, or shorten their names"
        )


def check_objective(
    objective: Mapping[str, float], heads: Heads, settings: Collection[str] = ()
) -> None:
    names = [head.name for head in heads]
    for name, weight in objective.items():
        if abs(weight) > _LARGEST_WEIGHT:
            raise ValueError(
                f"objective.{name} is {weight:g}, and the limit is {_LARGEST_WEIGHT:g}"
            )
        if name in names:
            continue
        remedy = f"Declare it as [feedback.{name}]"
        if name in settings:  # in TOML, a key that stands below a table is that table's
            remedy = "Move that setting above the first [section]"
        elif close := get_close_matches(name.lower(), names, 1, 0.75):
            remedy = f"Did you mean {close[0]}? Or else declare it as [feedback.{name}]"
        raise ValueError(
            f"objective.{name} is no kind of feedback; those are {', '.join(names)}. {remedy}"
        )
    if objective and not any(objective.values()):
        raise ValueError("objective weighs everything by 0, so it would order nothing")
