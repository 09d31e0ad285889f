"""The hashed features and crosses of a row, which the wide part and the counters share."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record
from freshrank.kernels.jit import inlined, kernel, loop, prefetch
from freshrank.schema.content import BLOCK
from freshrank.schema.features import CLICKS, Batch
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK, mix

GROUPS = 30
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
    # Five copies of features above, for the Bayesian model to forget at different speeds.
    USER_NOW,
    USER_TODAY,
    USER_LATELY,
    ITEM_TODAY,
    BIAS_NOW,
    # From here on a feature has an amount: its value over its group's. None of them is counted.
    PROFILE_ATTRIBUTE,
    PROFILE_ITEM,
    MATCH,  # two attributes whose values are equal, whatever those are
    # `models/content/` makes the rest. A trait is an attribute of the user or of the context.
    WORD,
    TOPIC,
    VECTOR,
    USER_WORD,
    USER_TOPIC,
    TRAIT_WORD,
    TRAIT_TOPIC,
    REPEAT,  # this user has been shown the item before, or has clicked it
    USER_ATTRIBUTE_NOW,  # one more copy, for the mood of a session
) = range(GROUPS)
LASTING = USER_NOW  # the groups before the copies
_COPIES = BIAS_NOW + 1 - LASTING

# The groups whose weights reach no list but their own user's.
IS_OWN = np.isin(
    np.arange(GROUPS),
    [USER, USER_ITEM, USER_CONTEXT, USER_ATTRIBUTE, USER_NOW, USER_TODAY, USER_LATELY],
) | np.isin(np.arange(GROUPS), [USER_WORD, USER_TOPIC, USER_ATTRIBUTE_NOW])

# Those that are logged even of a row that is not predicted, as the exposure statistics read them.
IS_OUTLINED = np.isin(np.arange(GROUPS), [BIAS, USER, ITEM, ATTRIBUTE, USER_LATELY])

# A feature's value sets how fast its group learns. The wide part leaves out the copies.
VALUES = np.array(
    [1.0, 1.0, 2.0, 1.5, 0.5, 1.0, 0.7, 0.7, 0.5, 0.5, 0.3, 0.3, 0.2]
    + [0] * _COPIES
    + [0.5, 0.4, 0.7, 0.7, 0.7, 1.5, 0.4, 1.5, 0.3, 0.7, 1.0, 0]
)
_PER_VALUE = 1 / np.where(VALUES, VALUES, 1)
# A group with more features than this shares out their speed, or one step would overshoot.
_CROWD = np.array([1, 1, 1, 1, 1, 3, 3, 3, 10, 10, 20, 10, 10] + [1] * _COPIES + [8, 3, 8])
_CROWD = np.pad(_CROWD, (0, GROUPS - len(_CROWD)), constant_values=1)
_CROSSED_CONTEXT, _CROSSED_ATTRIBUTES = 8, 32
_PROFILE_PAIRS = 256
_MOOD_ATTRIBUTES = 8
_MOST_SHOWINGS, _SINCE_SHOWN, _SINCE_CLICKED = 12, 100, 200
REPEAT_FEATURES = 4  # at most
_MOST_MATCHES = 16
_LEAST_HASH = 1 << 16  # a smaller value is a number's quantile
_ROWS_AHEAD = 8  # histories lie too far apart for the processor to guess the next one


class Features(NamedTuple):
    """The hashed features of some rows. Row i has those from `starts[i]` up to `starts[i + 1]`."""

    starts: Array  # [rows + 1]
    keys: Array  # [features] int64
    groups: Array  # [features] int8
    values: Array  # [features] float32


def crosses(batch: Batch, crossed_clicks: int) -> Features:
    """Cross the shown item with the user, their profile, their context and their latest clicks."""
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
    scratch = np.empty(_MOST_MATCHES, np.int64)
    for row in range(len(batch.item)):
        prefetch(views.history, row + _ROWS_AHEAD)
        contexts = _plain(views.context, row)
        attributes, profile = _plain(batch.attributes, row), _plain(views.profile, row)
        size = CONTEXT + 3 * contexts + 2 * attributes + _COPIES
        size += min(contexts, _CROSSED_CONTEXT) * min(attributes, _CROSSED_ATTRIBUTES)
        crossed = min(attributes, _CROSSED_ATTRIBUTES)
        size += profile + min(profile, _CROSSED_ATTRIBUTES)
        size += min(profile, _PROFILE_PAIRS // max(crossed, 1)) * crossed
        size += _matches(batch, row, scratch) + min(attributes, _MOOD_ATTRIBUTES)
        size += 3 * (batch.exposure[row].shown > 0) + (batch.exposure[row].since_clicked_s >= 0)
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
        context = views.context.values[views.context.starts[row] :][: _plain(views.context, row)]
        profile = views.profile.values[views.profile.starts[row] :][: _plain(views.profile, row)]
        own = batch.attributes
        attributes = own.values[own.starts[row] :][: _plain(own, row)]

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
        for token in profile[:_CROSSED_ATTRIBUTES]:
            at = _add(out, at, PROFILE_ITEM, token, item, min(len(profile), _CROSSED_ATTRIBUTES))
        profile = profile[: _PROFILE_PAIRS // max(len(attributes), 1)]
        for left in profile:
            for right in attributes:
                at = _add(out, at, PROFILE_ATTRIBUTE, left, right, len(profile) * len(attributes))
        matches = _matches(batch, row, out.keys[at:])
        for _ in range(matches):
            at = _add(out, at, MATCH, 0, out.keys[at], matches)
        for earlier in views.history[row, CLICKS, :crossed_clicks]:
            if earlier:
                at = _add(out, at, CLICKED_ITEM, earlier, item, crossed_clicks)
        at = add_repeats(out, at, batch.exposure[row])
        for token in attributes[:_MOOD_ATTRIBUTES]:
            at = _add(out, at, USER_ATTRIBUTE_NOW, user, token, 1)
        for group in range(USER_NOW, USER_LATELY + 1):
            at = _add(out, at, group, 0, user, 1)
        at = _add(out, at, ITEM_TODAY, 0, item, 1)
        _add(out, at, BIAS_NOW, 0, 0, 1)


@inlined
def add_repeats(out: Features, at: int, exposure: Record) -> int:
    """How often and how long ago the item was shown, and how long ago it was clicked."""
    if exposure.shown:
        shown = min(exposure.shown, _MOST_SHOWINGS)
        at = _add(out, at, REPEAT, 0, -1, 1)
        # A slope, so that a count which is rarely reached does not pass for a first showing.
        out.values[at - 1] *= shown / 4
        at = _add(out, at, REPEAT, 0, shown, 1)
        at = _add(out, at, REPEAT, 0, _SINCE_SHOWN + _time_bucket(exposure.since_shown_s), 1)
    if exposure.since_clicked_s >= 0:
        at = _add(out, at, REPEAT, 0, _SINCE_CLICKED + _time_bucket(exposure.since_clicked_s), 1)
    return at


@inlined
def _time_bucket(seconds: float) -> int:
    """Under a minute, 7 minutes, an hour, 8 hours, 3 days, and so on."""
    return int(math.log2(1 + max(seconds, 0) / 8) / 3)


@inlined
def _plain(tokens: Ragged, row: int) -> int:
    """How many of a row's tokens come before its words and vectors."""
    first, last = tokens.starts[row], tokens.starts[row + 1]
    while last > first and tokens.values[last - 1] < 0:
        last -= 1
    return int(last - first)


@inlined
def pair_of_fields(left: int, right: int) -> int:
    return left & FIELD_MASK | (right & FIELD_MASK) >> 32


@inlined
def _matches(batch: Batch, row: int, found: Array) -> int:
    """Note which fields share a value or a word with the item's, and return how many times.

    Of the context only words count, such as a query's.
    """
    own, count = batch.attributes, 0
    for is_profile, traits in ((True, batch.views.profile), (False, batch.views.context)):
        for left in traits.values[traits.starts[row] : traits.starts[row + 1]]:
            if left & NUMBER or left & VALUE_MASK < _LEAST_HASH or not (is_profile or left < BLOCK):
                continue
            for right in own.values[own.starts[row] : own.starts[row + 1]]:
                if not (left ^ right) & (NUMBER | VALUE_MASK) and count < _MOST_MATCHES:
                    found[count] = pair_of_fields(left, right)
                    count += 1
    return count


@inlined
def amount(group: int, value: float) -> float:
    """How much of a feature its row has."""
    has_amount = BIAS_NOW < group < USER_ATTRIBUTE_NOW
    return np.float32(value * _PER_VALUE[group] if has_amount else 1)  # type: ignore[return-value]


@inlined
def _add(out: Features, at: int, group: int, left: int, right: int, peers: int) -> int:
    value = VALUES[group]
    if peers > _CROWD[group]:
        value *= math.sqrt(_CROWD[group] / peers)
    offset = np.uint64(at)  # a signed index is checked for counting from the end
    out.keys[offset], out.groups[offset], out.values[offset] = (
        mix(left + group, right),
        group,
        value,
    )
    return at + 1
