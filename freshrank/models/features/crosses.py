"""The hashed features and crosses of a row, which the wide part and the counters share."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, kernel, loop, prefetch
from freshrank.schema.features import CLICKS, Batch
from freshrank.schema.tokens import mix

GROUPS = 18
(
    BIAS,
    POSITION,
    USER,
    ITEM,
    USER_ITEM,
    CONTEXT,
    USER_CONTEXT,
    ITEM_CONTEXT,
    ATTRIBUTE,
    USER_ATTRIBUTE,
    CONTEXT_ATTRIBUTE,
    PROFILE,
    CLICKED_ITEM,
    # The rest repeat a feature above, for the Bayesian model to forget at different speeds.
    USER_NOW,
    USER_TODAY,
    USER_LATELY,
    ITEM_TODAY,
    BIAS_NOW,
) = range(GROUPS)
LASTING = USER_NOW  # the groups before the repeats

# The groups whose weights reach no list but their own user's.
IS_OWN = np.isin(
    np.arange(GROUPS),
    [USER, USER_ITEM, USER_CONTEXT, USER_ATTRIBUTE, USER_NOW, USER_TODAY, USER_LATELY],
)

# A feature's value sets how fast its group learns. The wide part leaves out the repeats.
_VALUES = np.array([1.0, 1.0, 2.0, 1.5, 0.5, 1.0, 0.7, 0.7, 0.5, 0.5, 0.3, 0.3, 0.2] + [0] * 5)
# A group with more features than this shares out their speed, or one step would overshoot.
_CROWD = np.array([1, 1, 1, 1, 1, 3, 3, 3, 10, 10, 20, 10, 10] + [1] * 5)
_CROSSED_CONTEXT, _CROSSED_ATTRIBUTES = 8, 32
_ROWS_AHEAD = 8  # histories lie too far apart for the processor to guess the next one


class Features(NamedTuple):
    """The hashed features of some rows. Row i has those from `starts[i]` up to `starts[i + 1]`."""

    starts: Array  # [rows + 1]
    keys: Array  # [features] int64
    groups: Array  # [features] int8
    values: Array  # [features] float32


def crosses(batch: Batch, crossed_clicks: int) -> Features:
    """Cross the shown item with the user, their context and their latest clicks."""
    crossed_clicks = min(crossed_clicks, batch.views.history.shape[2])
    starts = _starts(batch, crossed_clicks)
    total = starts[-1]
    features = Features(
        starts, np.empty(total, np.int64), np.empty(total, np.int8), np.empty(total, np.float32)
    )
    _fill(features, batch, crossed_clicks)
    return features


@kernel
def _starts(batch: Batch, crossed_clicks: int) -> Array:
    views, starts = batch.views, np.zeros(len(batch.item) + 1, np.int64)
    for row in range(len(batch.item)):
        prefetch(views.history, row + _ROWS_AHEAD)
        contexts = views.context.starts[row + 1] - views.context.starts[row]
        attributes = batch.attributes.starts[row + 1] - batch.attributes.starts[row]
        size = CONTEXT + 3 * contexts + 2 * attributes + GROUPS - LASTING
        size += min(contexts, _CROSSED_CONTEXT) * min(attributes, _CROSSED_ATTRIBUTES)
        size += views.profile.starts[row + 1] - views.profile.starts[row]
        for position in range(crossed_clicks):
            size += views.history[row, CLICKS, position] != 0
        starts[row + 1] = starts[row] + size
    return starts


@loop
def _fill(out: Features, batch: Batch, crossed_clicks: int) -> None:
    views = batch.views
    for row, item in enumerate(batch.item):
        prefetch(views.history, row + _ROWS_AHEAD)
        user = views.facts[row].user
        context = views.context.values[views.context.starts[row] : views.context.starts[row + 1]]
        profile = views.profile.values[views.profile.starts[row] : views.profile.starts[row + 1]]
        first, last = batch.attributes.starts[row], batch.attributes.starts[row + 1]
        attributes = batch.attributes.values[first:last]

        at = _add(out, out.starts[row], BIAS, 0, 0, 1)
        at = _add(out, at, POSITION, 0, batch.position[row], 1)
        at = _add(out, at, USER, 0, user, 1)
        at = _add(out, at, ITEM, 0, item, 1)
        at = _add(out, at, USER_ITEM, user, item, 1)
        for token in context:
            at = _add(out, at, CONTEXT, 0, token, len(context))
            at = _add(out, at, USER_CONTEXT, user, token, len(context))
            at = _add(out, at, ITEM_CONTEXT, item, token, len(context))
        for token in attributes:
            at = _add(out, at, ATTRIBUTE, 0, token, len(attributes))
            at = _add(out, at, USER_ATTRIBUTE, user, token, len(attributes))
        context, attributes = context[:_CROSSED_CONTEXT], attributes[:_CROSSED_ATTRIBUTES]
        for left in context:
            for right in attributes:
                at = _add(out, at, CONTEXT_ATTRIBUTE, left, right, len(context) * len(attributes))
        for token in profile:
            at = _add(out, at, PROFILE, 0, token, len(profile))
        for earlier in views.history[row, CLICKS, :crossed_clicks]:
            if earlier:
                at = _add(out, at, CLICKED_ITEM, earlier, item, crossed_clicks)
        for group in range(USER_NOW, USER_LATELY + 1):
            at = _add(out, at, group, 0, user, 1)
        at = _add(out, at, ITEM_TODAY, 0, item, 1)
        _add(out, at, BIAS_NOW, 0, 0, 1)


@inlined
def _add(out: Features, at: int, group: int, left: int, right: int, peers: int) -> int:
    value = _VALUES[group]
    if peers > _CROWD[group]:
        value *= math.sqrt(_CROWD[group] / peers)
    offset = np.uint64(at)  # a signed index is checked for counting from the end
    out.keys[offset], out.groups[offset], out.values[offset] = (
        mix(left + group, right),
        group,
        value,
    )
    return at + 1
