"""A model's inputs as the parts that a person would name, and how to take each away."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, length
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS, Batch, unexposed
from freshrank.schema.tokens import FIELD_MASK, NUMBER
from freshrank.schema.vocabulary import VOCABULARY

MAX_FIELDS = 16  # the commonest attributes; the others count as one
_MAX_NAMED = 3  # values of a list
_CONTENT = -1  # stands for the field of words and vectors, which are encoded together
_UNKNOWN_ITEM = 1  # a key
_FOR_ANYONE = "How items {} do, for anyone."
_SEQUENCES = {
    CLICKS: ("Recent clicks", "How it goes with what this user clicked last."),
    DISLIKES: ("Recent dislikes", "How it goes with what this user disliked."),
    UNCLICKS: ("Passed over", "How it goes with what this user saw and did not click."),
}


class Part(NamedTuple):
    """Some of a batch's inputs."""

    name: Callable[[int], str]  # in that row
    meaning: str
    remove: Callable[[Batch], Batch]

    @staticmethod
    def called(name: str, meaning: str, remove: Callable[[Batch], Batch]) -> "Part":
        return Part(lambda row: name, meaning, remove)


def stages_of(batch: Batch, stranger: Array) -> list[list[Part]]:
    """What a new item would get from a stranger, what this one gets, and what this user adds.

    The rows are all one user's. `stranger` is [1] USER_STATS of a user with no past.
    """
    views, blank = batch.views, Ragged.blank(length(batch))
    record = Part.called(
        "The item's own record",
        "How everyone has responded to this item, beyond what its attributes suggest.",
        lambda batch: batch._replace(item=np.full_like(batch.item, _UNKNOWN_ITEM)),
    )
    taste = Part.called(
        "This user's taste",
        "What the model has learned from all of this user's feedback, and from users like them.",
        partial(_with_views, facts=stranger.repeat(length(batch))),
    )
    exposure = Part.called(
        "Earlier showings",
        "How often and how lately this user was shown it or clicked it, against other items.",
        lambda batch: batch._replace(exposure=unexposed(length(batch))),
    )
    profile = Part.called(
        "This user's attributes",
        "How users with these attributes respond to it.",
        partial(_with_views, profile=blank),
    )
    context = Part.called(
        "The context", "How it does in this context.", partial(_with_views, context=blank)
    )
    features = Part.called(
        "The candidate's features",
        "What came with this candidate in the request.",
        lambda batch: batch._replace(features=blank),
    )
    tokens = {profile: views.profile, context: views.context, features: batch.features}
    personal = [taste, exposure, *(part for part, own in tokens.items() if len(own.values))]
    personal += (
        Part.called(*words, partial(_without_sequence, sequence))
        for sequence, words in _SEQUENCES.items()
        if views.history[0, sequence].any()
    )
    return [_attribute_parts(batch.attributes), [record], personal]


def _attribute_parts(tokens: Ragged) -> list[Part]:
    counts = Counter(_fields(tokens.values).tolist())
    has_content = counts.pop(_CONTENT, 0)
    fields = [field for field, _ in counts.most_common()]
    parts = [
        Part(partial(_name, tokens, field), _FOR_ANYONE.format("with this value"), _without(field))
        for field in fields[:MAX_FIELDS]
    ]
    if others := fields[MAX_FIELDS:]:
        meaning = _FOR_ANYONE.format("with these values")
        parts.append(Part.called("Other attributes", meaning, _without(*others)))
    if has_content:
        meaning = _FOR_ANYONE.format("with content like this")
        parts.append(Part.called("Words and vectors", meaning, _without(_CONTENT)))
    return parts


def _fields(tokens: Array) -> Array:
    return np.where(tokens < 0, _CONTENT, tokens & FIELD_MASK)


def _name(tokens: Ragged, field: int, row: int) -> str:
    own = tokens.row(row)
    own = own[_fields(own) == field]
    # A whole number is a category too, which names it better.
    own = categories if len(categories := own[own & NUMBER == 0]) else own
    names = [VOCABULARY.name(token, "item") for token in own.tolist()]
    more = ", …" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more or f"no {VOCABULARY.field(field, 'item')}"


def _without(*fields: int) -> Callable[[Batch], Batch]:
    def remove(batch: Batch) -> Batch:
        starts, values = batch.attributes
        kept = np.flatnonzero(~np.isin(_fields(values), fields))
        return batch._replace(attributes=Ragged(kept.searchsorted(starts), values[kept]))

    return remove


def _without_sequence(sequence: int, batch: Batch) -> Batch:
    history, ages_s = batch.views.history.copy(), batch.views.ages_s.copy()
    history[:, sequence] = ages_s[:, sequence] = 0
    return _with_views(batch, history=history, ages_s=ages_s)


def _with_views(batch: Batch, **columns: Any) -> Batch:
    return batch._replace(views=batch.views._replace(**columns))
