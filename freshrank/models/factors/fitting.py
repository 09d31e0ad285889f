"""Alternating least squares on a stream: one vector at a time is fitted anew to its labels.

One pass of gradient steps wastes the early labels, which meet vectors that mean nothing yet. So
recent labels are kept in a ring, each linked to the one before of its user and of its item.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, prefetch, routine, summing_routine
from freshrank.kernels.tables import CHANGED
from freshrank.models.factors.vectors import (
    BIASES,
    ITEM,
    SIZE,
    USER,
    WAYS,
    attribute_key,
    bucket_of,
    centre_key,
    find,
    write_prior,
)
from freshrank.models.linear.vectors import Lanes, lanes_for, load, store
from freshrank.schema.tokens import mix

LABEL = np.dtype(
    [
        ("rows", "<i4", (2,)),  # by side, like the next two
        ("back", "<i4", (2,)),  # how far back the label before is; 0 if there is none
        ("checks", "<i2", (2,)),  # a few bits of the key, since a row may have changed hands
        ("offsets", "u1", (2,)),  # which of the offsets its position and its repeats select
        ("clicked", "?"),
    ],
    align=True,
)
# Beside each row: its latest label's number, and how many have come since it was fitted.
CHAIN = np.dtype([("latest", "<i8"), ("fresh", "<i8")])

MOST_LABELS = 1024  # that one vector is fitted to
_REFITS = 12, 8  # by side: a vector is fitted again once its labels grow by one part in so many
_BIAS_PRECISION, _LEAST_PRECISION, _NOISE = 3.0, 1.5, 1.2
_LONGEST_STEP = 1.0
_SEED = 0.1  # the spread of users' priors, without which all vectors would stay at zero
_ATTRIBUTE_RATE, _ATTRIBUTE_DECAY = 0.015, 0.05
_CROWD = 3  # more attributes than this share out their rate
_CENTRING_RATE = 0.01
_LANES = (0,) * SIZE


class Tables(NamedTuple):
    """The factorisation's state, with the dirty flags of each table."""

    rows: Array  # ROW
    rows_dirty: Array
    chains: Array  # CHAIN, by row
    chains_dirty: Array
    labels: Array  # LABEL; number n is at n % len(labels)
    labels_dirty: Array
    totals: Array  # one row, with `labels` and `offsets`
    scratch: Array  # [SIZE + 2, SIZE] float32


@routine
def admit(tables: Tables, key: int, now_s: int) -> int:
    """The key's row. A new key takes that of its bucket which has gone longest without a label."""
    row = find(tables.rows, key)
    if row < 0:
        row = first = bucket_of(tables.rows, key)
        for other in range(first, first + WAYS):
            if _last_use(tables, other) < _last_use(tables, row):
                row = other
        entry = tables.rows[row]
        entry.key, entry.since_s, entry.labels = key, now_s, 0
        for i in range(SIZE):
            entry.vector[i] = entry.own[i] = 0
        tables.chains[row].latest = tables.chains[row].fresh = 0
        tables.rows_dirty[row] = tables.chains_dirty[row] = CHANGED
    return row


@inlined
def _last_use(tables: Tables, row: int) -> int:
    return int(tables.chains[row].latest) if tables.rows[row].key else -1


@routine
def link(tables: Tables, side: int, key: int, attributes: Array, now_s: int, counts: bool) -> int:
    """Give the newest label its user or its item, whose chain it joins if it `counts`."""
    number, row = tables.totals[0].labels, admit(tables, key, now_s)
    label, chain = tables.labels[number % len(tables.labels)], tables.chains[row]
    label.rows[side], label.checks[side] = row, _check(key)
    is_linked = chain.latest and number - chain.latest < len(tables.labels)
    label.back[side] = number - chain.latest if is_linked else 0
    if not chain.latest and not tables.rows[row].labels:
        _write_mean(tables.rows, side, key, attributes, tables.rows[row].vector)
    if counts:
        chain.latest, chain.fresh, tables.chains_dirty[row] = number, chain.fresh + 1, CHANGED
    return row


@inlined
def is_due(tables: Tables, side: int, row: int, patience: int) -> bool:
    """With `patience`, it waits for so many times as many labels."""
    fresh = tables.chains[row].fresh
    labels = min(tables.rows[row].labels + fresh, MOST_LABELS)
    return bool(fresh * _REFITS[side] >= patience * labels)


@routine
def relabel(tables: Tables, user: int, item: int, clicked: bool, is_shared: bool) -> None:
    """Change the user's latest label for this item that is not yet so, if it is still kept."""
    row, other = find(tables.rows, ~user), find(tables.rows, item)
    number = tables.chains[row].latest if row >= 0 and is_shared else 0
    for _ in range(MOST_LABELS):
        if not _is_kept(tables, number):
            return
        at = number % len(tables.labels)
        label = tables.labels[at]
        if label.rows[ITEM] == other and label.clicked != clicked:
            label.clicked, tables.labels_dirty[at] = clicked, CHANGED
            return
        number = number - label.back[USER] if label.back[USER] else 0


@routine
def fit(tables: Tables, side: int, row: int, attributes: Array, is_shared: bool) -> bool:
    """Take one Newton step for a row, and move its attributes' vectors a little the same way.

    Return false, having changed no vector, if the step was not finite.
    """
    entry, chain, scratch = tables.rows[row], tables.chains[row], tables.scratch
    hessian, step, mean, vector = scratch[:SIZE], scratch[SIZE], scratch[SIZE + 1], entry.vector
    labels, fresh = min(entry.labels + chain.fresh, MOST_LABELS), chain.fresh
    entry.labels, chain.fresh, tables.rows_dirty[row] = labels, 0, CHANGED

    found, weight = _sum_labels(tables, side, row, labels, labels)
    # The ring has lost the rest. The vector stands for those, and only the fresh ones may move it.
    is_whole, scale = found == labels, labels / max(found, 1)
    if not is_whole:
        _sum_labels(tables, side, row, found, fresh)
    _write_mean(tables.rows, side, entry.key, attributes, mean)
    # Noise grows with the root of the evidence, and must never pass for a factor.
    precision = _LEAST_PRECISION + _NOISE * math.sqrt(scale * weight)
    for i in range(SIZE):
        own = _BIAS_PRECISION if i < BIASES else precision
        store(hessian, i * SIZE, _line(hessian, i) * (0 if i == side else scale))
        hessian[i, side] = 0
        hessian[i, i] += own
        step[i] = 0 if i == side else step[i] - is_whole * own * (vector[i] - mean[i])
    if not _solve(hessian, step):
        return False

    write_prior(tables.rows, entry.key, attributes, mean)
    for i in range(SIZE):
        vector[i] += min(max(step[i], -_LONGEST_STEP), _LONGEST_STEP)
        entry.own[i] = step[i] = 0 if i == side else vector[i] - mean[i]
    if is_shared and len(attributes):
        # What all users share, times what all items do, could grow for ever against the offsets.
        _move(tables, centre_key(entry.key), mean, -_CENTRING_RATE, 0.0)
        rate = _ATTRIBUTE_RATE * fresh / labels * min(_CROWD / len(attributes), 1)
        for token in attributes:
            _move(tables, attribute_key(token), step, rate, _ATTRIBUTE_DECAY)
    return True


@routine
def _move(tables: Tables, key: int, towards: Array, rate: float, decay: float) -> None:
    """Step an attribute's vector, but not its bias. That would follow the few items that a feed
    keeps showing, and then lift all that are like them, until one topic filled the feed."""
    row = admit(tables, key, 0)
    vector = tables.rows[row].own
    for i in range(BIASES, SIZE):
        vector[i] += rate * (towards[i] - decay * vector[i])
    tables.chains[row].latest = tables.totals[0].labels
    tables.rows_dirty[row] = tables.chains_dirty[row] = CHANGED


@routine
def _write_mean(rows: Array, side: int, key: int, attributes: Array, out: Array) -> None:
    write_prior(rows, key, attributes, out)
    out[side] = 1
    if side == USER:
        signs = mix(key, 0)
        for i in range(BIASES, SIZE):
            out[i] += _SEED if signs >> i & 1 else -_SEED


@summing_routine
def _sum_labels(tables: Tables, side: int, row: int, most: int, pulling: int) -> tuple[int, float]:
    """The Hessian of a row's `most` latest labels, and the gradient of the `pulling` latest.

    Return how many the ring still has, and the sum of their variances.
    """
    hessian, offsets, size = tables.scratch, tables.totals[0].offsets, len(tables.labels)
    gradient = lanes_for(_LANES, np.float32(0))
    for i in range(SIZE):
        store(hessian, i * SIZE, gradient)
    vector, number, found, weight = tables.rows[row].vector, tables.chains[row].latest, 0, 0.0
    at = number % size
    while found < most and _is_kept(tables, number):
        label = tables.labels[at]
        back, found = label.back[side], found + 1
        number, at = number - back if back else 0, at - back + size * (back > at)
        prefetch(tables.labels, at)
        partner = tables.rows[label.rows[1 - side]]
        if _check(partner.key) != label.checks[1 - side]:
            continue
        logit = offsets[0] + offsets[label.offsets[0]] + offsets[label.offsets[1]]
        for i in range(SIZE):
            logit += vector[i] * partner.vector[i]
        p: Any = np.float32(1 / (1 + math.exp(-logit)))
        other, weight = _line(partner.vector, 0), weight + (p - p * p)
        gradient += other * ((label.clicked - p) * (found <= pulling))
        scaled = other * (p - p * p)
        for i in range(SIZE):
            store(hessian, i * SIZE, _line(hessian, i) + scaled * partner.vector[i])
    store(tables.scratch, SIZE * SIZE, gradient)
    return found, weight


@inlined
def _line(matrix: Array, line: int) -> Lanes:
    return load(matrix, line * SIZE, lanes_for(_LANES, np.float32(0)))


@routine
def _solve(matrix: Array, vector: Array) -> bool:
    """Solve a positive definite system in place. Return whether the result is finite."""
    for i in range(SIZE):
        pivot = _line(matrix, i)
        for j in range(i + 1, SIZE):
            factor = matrix[j, i] / matrix[i, i]
            vector[j] -= factor * vector[i]
            store(matrix, j * SIZE, _line(matrix, j) - pivot * factor)
    for i in range(SIZE - 1, -1, -1):
        for j in range(i + 1, SIZE):
            vector[i] -= matrix[i, j] * vector[j]
        vector[i] /= matrix[i, i]
    return math.isfinite(vector[0])


@inlined
def _is_kept(tables: Tables, number: int) -> bool:
    return bool(number > 0 and tables.totals[0].labels - number < len(tables.labels))


@inlined
def _check(key: int) -> int:
    return key >> 32 & 0x7FFF
