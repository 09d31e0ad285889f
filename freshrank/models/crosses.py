"""The hashed features and crosses of a row, which the wide part and the counters share."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array
from freshrank.jit import kernel, routine
from freshrank.models.base import CLICKS, Batch
from freshrank.models.tokens import mix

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
    # The rest repeat a feature above, for `beliefs` to forget at different speeds.
    USER_NOW,
    USER_TODAY,
    USER_LATELY,
    ITEM_TODAY,
    BIAS_NOW,
) = range(GROUPS)
LASTING = USER_NOW  # the groups before the repeats

# A feature's value sets how fast its group learns. The wide part stops at the first 0.
_VALUES = np.array([1.0, 1.0, 2.0, 1.5, 0.5, 1.0, 0.7, 0.7, 0.5, 0.5, 0.3, 0.3, 0.2] + [0] * 5)
# A group with more features than this shares out their speed, or one step would overshoot.
_CROWD = np.array([1, 1, 1, 1, 1, 3, 3, 3, 10, 10, 20, 10, 10] + [1] * 5)
_CROSSED_CONTEXT, _CROSSED_ATTRIBUTES = 8, 32


class Features(NamedTuple):
    """Row i has the features from `starts[i]` up to `starts[i + 1]`."""

    starts: Array
    keys: Array
    groups: Array
    values: Array

    def widest(self, rows: Array) -> int:
        return int((self.starts[rows + 1] - self.starts[rows]).max(initial=0))


def crosses(batch: Batch, crossed_clicks: int) -> Features:
    """Cross the shown item with the user, their context and their latest clicks."""
    views = batch.views
    clicked = np.ascontiguousarray(views.history[:, CLICKS, :crossed_clicks])
    contexts, attributes = views.context.sizes, batch.attributes.sizes
    sizes = CONTEXT + 3 * contexts + 2 * attributes + views.profile.sizes
    sizes += contexts.clip(max=_CROSSED_CONTEXT) * attributes.clip(max=_CROSSED_ATTRIBUTES)
    sizes += np.count_nonzero(clicked, axis=1) + GROUPS - LASTING
    starts = np.concatenate([[0], sizes.cumsum()])
    total = starts[-1]
    features = Features(
        starts, np.empty(total, np.int64), np.empty(total, np.int8), np.empty(total, np.float32)
    )
    _fill(features, batch, clicked)
    return features


@kernel
def _fill(out: Features, batch: Batch, clicked: Array) -> None:
    views = batch.views
    for row, item in enumerate(batch.item):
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
        for earlier in clicked[row]:
            if earlier:
                at = _add(out, at, CLICKED_ITEM, earlier, item, clicked.shape[1])
        for group in range(USER_NOW, USER_LATELY + 1):
            at = _add(out, at, group, 0, user, 1)
        at = _add(out, at, ITEM_TODAY, 0, item, 1)
        _add(out, at, BIAS_NOW, 0, 0, 1)


@routine
def _add(out: Features, at: int, group: int, left: int, right: int, peers: int) -> int:
    out.keys[at] = mix(left + group, right)
    out.groups[at] = group
    out.values[at] = _VALUES[group]
    if peers > _CROWD[group]:
        out.values[at] *= math.sqrt(_CROWD[group] / peers)
    return at + 1
