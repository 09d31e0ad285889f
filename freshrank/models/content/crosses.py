"""The features that a row gets from its words and its encoded vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import loop
from freshrank.models.content.blocks import Terms, find_blocks, lane_terms, token_terms
from freshrank.models.content.space import TOPICS
from freshrank.models.features import crosses
from freshrank.models.features.crosses import VALUES, Features
from freshrank.schema.content import MAX_WIDTH, MAX_WORDS, ROOM
from freshrank.schema.features import Batch
from freshrank.schema.tokens import mix

# How many of each go into a cross that has many on its other side too.
_WORDS, _TOKENS, _TOPICS = 16, 8, 12


class Cross(NamedTuple):
    """Each of a row's terms on the left with each on the right."""

    group: int
    left: Terms
    right: Terms


class _Side:
    """The terms of the items, the profiles or the contexts."""

    def __init__(self, tokens: Ragged) -> None:
        self.tokens, self.blocks = tokens, find_blocks(tokens)
        self.has_content = len(self.blocks.at) > 0

    def plain(self, most: int) -> Terms:
        return token_terms(self.tokens, False, most)

    def words(self, most: int) -> Terms:
        return token_terms(self.tokens, True, most)

    def lanes(self, first: int, stop: int) -> Terms:
        return lane_terms(self.tokens, self.blocks, first, stop)


def content_crosses(batch: Batch) -> Iterator[Cross]:
    views = batch.views
    item, *traits = map(_Side, (batch.attributes, views.profile, views.context))
    alone = _one_each(np.zeros_like(batch.item))
    for side in (item, *traits):
        if side.has_content:
            yield Cross(crosses.WORD, alone, side.words(MAX_WORDS))
            yield Cross(crosses.TOPIC, alone, side.lanes(0, TOPICS))
            yield Cross(crosses.VECTOR, alone, side.lanes(ROOM, ROOM + MAX_WIDTH))
    if item.has_content:
        user, topics, words = (
            _one_each(views.facts["user"]),
            item.lanes(0, TOPICS),
            item.words(_WORDS),
        )
        yield Cross(crosses.USER_TOPIC, user, topics)
        yield Cross(crosses.USER_WORD, user, words)
        for side in traits:
            plain = side.plain(_TOKENS)
            yield Cross(crosses.TRAIT_TOPIC, plain, topics)
            yield Cross(crosses.TRAIT_WORD, plain, words)
    for side in traits:
        if side.has_content:
            topics = side.lanes(0, TOPICS)
            yield Cross(crosses.MATCH, alone, side.lanes(TOPICS, ROOM))
            yield Cross(crosses.PROFILE_ITEM, topics, _one_each(batch.item))
            yield Cross(crosses.TRAIT_TOPIC, topics, item.plain(_TOKENS))
            yield Cross(crosses.TRAIT_WORD, side.words(_WORDS), item.plain(_TOKENS))
            yield Cross(crosses.TRAIT_TOPIC, side.lanes(0, _TOPICS), item.lanes(0, _TOPICS))


def with_content(batch: Batch, plain: Features) -> Features:
    """Each row's features of content, and then its `plain` ones."""
    own = [
        cross for cross in content_crosses(batch) if len(cross.left.keys) * len(cross.right.keys)
    ]
    if not own:
        return plain
    starts = plain.starts.copy()
    for cross in own:
        starts[1:] += (np.diff(cross.left.starts) * np.diff(cross.right.starts)).cumsum()
    features = Features(starts, *(np.empty(starts[-1], column.dtype) for column in plain[1:]))
    ends = starts[:-1].copy()
    for cross in own:
        _add(features, ends, *cross)
    _append(features, ends, plain)
    return features


def _one_each(keys: Array) -> Terms:
    return Terms(np.arange(len(keys) + 1), np.array(keys), np.ones(len(keys), np.float32))


@loop
def _add(out: Features, ends: Array, group: int, left: Terms, right: Terms) -> None:
    for row, at in enumerate(ends):
        first, last = right.starts[row], right.starts[row + 1]
        keys, amounts = right.keys[first:last], right.amounts[first:last]
        for i in range(left.starts[row], left.starts[row + 1]):
            key, value = left.keys[i] + group, VALUES[group] * left.amounts[i]
            new_keys, groups, values = out.keys[at:], out.groups[at:], out.values[at:]
            for j in range(len(keys)):
                new_keys[j], groups[j], values[j] = mix(key, keys[j]), group, value * amounts[j]
            at += len(keys)
        ends[row] = at


@loop
def _append(out: Features, ends: Array, more: Features) -> None:
    for row, at in enumerate(ends):
        for i in range(more.starts[row], more.starts[row + 1]):
            out.keys[at], out.groups[at] = more.keys[i], more.groups[i]
            out.values[at] = more.values[i]
            at += 1
