"""How good a set of predicted probabilities was: ranking, loss and calibration."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.kernels.key_index import KeyIndex

# One prediction of exactly 0 or 1 that turns out wrong must not make the mean loss infinite.
_EPSILON = 1e-15
_BLOCK_ROWS = 1 << 16
_MOST_PAIRS = 100_000  # of one user's rows, beyond which sorting them is faster
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")

_Labels = NDArray[np.bool_]
_Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Quality:
    """The figures by which predicted probabilities are judged.

    A figure is None where it is undefined: all with no rows, the AUCs with one class.

    `user_auc` is the mean of each user's own AUC, weighted by the user's rows, over users who
    have both labels. `rate` is the observed share of positives, to compare with `mean_p`.
    `calibration_error` is the mean gap between the two over the bins of `calibration_curve`.
    """

    auc: float | None
    user_auc: float | None
    log_loss: float | None
    rate: float | None
    mean_p: float | None
    calibration_error: float | None


@dataclass(frozen=True)
class CalibrationBin:
    """Rows with similar predictions: what was predicted for them, and what happened."""

    rows: int
    mean_p: float
    rate: float


def measure(
    labels: ArrayLike, probabilities: ArrayLike, users: ArrayLike, bins: int = 10
) -> Quality:
    """Judge `probabilities` against 0/1 `labels`; `users` has an integer for each row's user."""
    y, p = _checked(labels, probabilities)
    groups = np.asarray(users)
    if groups.shape != y.shape:
        raise ValueError(f"got {groups.size} users for {y.size} labels")
    if not y.size:
        return Quality(None, None, None, None, None, None)
    # No more than two arrays as long as the log are made at a time: it may be a very long one.
    user_auc = _user_auc(y, p, groups)
    ranked, positives = _sorted(y, p)
    curve = _curve(ranked, positives, bins)
    return Quality(
        auc=_auc(ranked, positives),
        user_auc=user_auc,
        log_loss=sum(float(_losses(y[b], p[b]).sum()) for b in _blocks(y.size)) / y.size,
        rate=positives.size / y.size,
        mean_p=float(p.mean()),
        calibration_error=sum(one.rows * abs(one.mean_p - one.rate) for one in curve) / y.size,
    )


def log_losses(labels: ArrayLike, probabilities: ArrayLike) -> NDArray[np.float64]:
    """Each row's loss, in nats."""
    return _losses(*_checked(labels, probabilities))


def calibration_curve(
    labels: ArrayLike, probabilities: ArrayLike, bins: int = 10
) -> list[CalibrationBin]:
    """Cut the rows into up to `bins` bins of equal count, lowest predictions first.

    Equal predictions always share a bin, so the curve does not depend on the order of the rows.
    """
    y, p = _checked(labels, probabilities)
    return _curve(*_sorted(y, p), bins) if y.size else []


def _checked(labels: ArrayLike, probabilities: ArrayLike) -> tuple[_Labels, _Numbers]:
    y, p = np.asarray(labels), np.asarray(probabilities, np.float64)
    if y.ndim != 1 or y.shape != p.shape:
        raise ValueError(f"need one probability for each label, not shapes {p.shape}, {y.shape}")
    if y.dtype != bool and not ((y == 0) | (y == 1)).all():
        raise ValueError("labels must be 0 or 1")
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("probabilities must be between 0 and 1")
    return np.ascontiguousarray(y, bool), np.ascontiguousarray(p)


def _losses(y: _Labels, p: _Numbers) -> _Numbers:
    return -np.log(np.maximum(np.abs(~y - p), _EPSILON))


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, size, _BLOCK_ROWS)]


def _sorted(y: _Labels, p: _Numbers) -> tuple[_Numbers, _Numbers]:
    """The predictions of all rows, and of the positive ones."""
    positives = p.compress(y)
    positives.sort()
    return np.sort(p), positives


def _curve(ranked: _Numbers, positives: _Numbers, bins: int) -> list[CalibrationBin]:
    if bins < 1:
        raise ValueError("bins must be at least 1")
    edges = np.unique(ranked[np.arange(bins) * ranked.size // bins])
    starts = np.searchsorted(ranked, edges)
    rows = np.diff(starts, append=ranked.size)
    mean_p = np.add.reduceat(ranked, starts) / rows
    rate = np.diff(np.searchsorted(positives, edges), append=positives.size) / rows
    return list(map(CalibrationBin, rows.tolist(), mean_p.tolist(), rate.tolist()))


def _auc(ranked: _Numbers, positives: _Numbers) -> float | None:
    """Mann-Whitney: a positive beats the rows below it, and half of those that tie with it."""
    count = positives.size
    if count in (0, ranked.size):
        return None
    twice_beaten = sum(
        int(np.searchsorted(ranked, positives[block], side).sum())
        for block in _blocks(count)
        for side in _SIDES
    )
    return (twice_beaten - count * count) / (2 * count * (ranked.size - count))


def _user_auc(y: _Labels, p: _Numbers, users: NDArray[np.int64]) -> float | None:
    index, owners = KeyIndex(), np.empty(y.size, np.int32)
    for block in _blocks(y.size):
        owners[block] = index.add(users[block].astype(np.int64)).numbers
    grouped, starts = _grouped(y, p, owners, len(index))
    negatives, positives = np.diff(starts).reshape(-1, 2).T
    pairs, rows = negatives * positives, negatives + positives
    aucs = _twice_beaten(grouped, starts, pairs <= _MOST_PAIRS) / np.maximum(2 * pairs, 1)
    for user in np.flatnonzero(pairs > _MOST_PAIRS).tolist():
        first, middle, last = starts[2 * user : 2 * user + 3]
        aucs[user] = _auc(np.sort(grouped[first:last]), np.sort(grouped[middle:last]))
    return float(np.average(aucs, weights=rows)) if rows.any() else None


@kernel
def _grouped(y: _Labels, p: _Numbers, owners: Array, users: int) -> tuple[_Numbers, Array]:
    """Each user's negatives, then their positives, and where each such run starts.

    A user who lacks either has none.
    """
    counts = np.zeros(2 * users, np.int64)
    for row in range(len(y)):
        counts[2 * owners[row] + y[row]] += 1
    starts, cursors = np.zeros(2 * users + 1, np.int64), np.empty(2 * users, np.int64)
    for run in range(2 * users):
        has_both = counts[run] > 0 and counts[run ^ 1] > 0
        starts[run + 1] = starts[run] + counts[run] * has_both
        cursors[run] = starts[run] if has_both else -1
    grouped = np.empty(starts[-1])
    for row in range(len(y)):
        run = 2 * owners[row] + y[row]
        if cursors[run] >= 0:
            grouped[cursors[run]] = p[row]
            cursors[run] += 1
    return grouped, starts


@kernel
def _twice_beaten(grouped: _Numbers, starts: Array, chosen: Array) -> Array:
    """For each chosen user, by trying every pair. A tie counts half."""
    beaten = np.zeros(len(starts) // 2, np.int64)
    for user in range(len(beaten)):
        negatives = grouped[starts[2 * user] : starts[2 * user + 1]]
        positives = grouped[starts[2 * user + 1] : starts[2 * user + 2]]
        total = 0
        for i in range(len(positives) if chosen[user] else 0):
            for j in range(len(negatives)):
                total += (positives[i] > negatives[j]) + (positives[i] >= negatives[j])
        beaten[user] = total
    return beaten
