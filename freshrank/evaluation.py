"""How good a set of predicted probabilities was: ranking, loss and calibration."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# One prediction of exactly 0 or 1 that turns out wrong must not make the mean loss infinite.
_EPSILON = 1e-15
_BLOCK_ROWS = 1 << 18
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")

_Labels = NDArray[np.bool_]
_Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Quality:
    """A figure is None where it is undefined: all with no rows, the AUCs with one class.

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
        log_loss=sum(float(log_losses(y[b], p[b]).sum()) for b in _blocks(y.size)) / y.size,
        rate=positives.size / y.size,
        mean_p=float(p.mean()),
        calibration_error=sum(one.rows * abs(one.mean_p - one.rate) for one in curve) / y.size,
    )


def log_losses(labels: ArrayLike, probabilities: ArrayLike) -> NDArray[np.float64]:
    """Each row's loss, in nats."""
    y, p = _checked(labels, probabilities)
    return -np.log(np.maximum(np.where(y, p, 1 - p), _EPSILON))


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
    if not ((y == 0) | (y == 1)).all():
        raise ValueError("labels must be 0 or 1")
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("probabilities must be between 0 and 1")
    return y.astype(bool, copy=False), p


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, size, _BLOCK_ROWS)]


def _sorted(y: _Labels, p: _Numbers) -> tuple[_Numbers, _Numbers]:
    """The predictions of all rows, and of the positive ones."""
    positives = p[y]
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
    by_user, start, total, weight = np.argsort(users), 0, 0.0, 0
    while start < y.size:  # a block of whole users at a time
        last = users[by_user[min(start + _BLOCK_ROWS, y.size) - 1]]
        stop = bisect_right(by_user, last, lo=start, key=users.__getitem__)
        rows = by_user[start:stop]
        rows = rows[np.lexsort((p[rows], users[rows]))]
        aucs, sizes = _grouped_aucs(y[rows].astype(np.float64), p[rows], users[rows])
        start, total, weight = stop, total + float((aucs * sizes).sum()), weight + int(sizes.sum())
    return total / weight if weight else None


def _grouped_aucs(
    y: _Numbers, p: _Numbers, groups: NDArray[np.int64]
) -> tuple[_Numbers, NDArray[np.int64]]:
    """The AUC and the size of each group that has both labels. Rows are sorted by group, then p."""
    new_group = np.concatenate([[True], groups[1:] != groups[:-1]])
    new_tie = new_group | np.concatenate([[True], p[1:] != p[:-1]])
    group_starts, tie_starts = np.flatnonzero(new_group), np.flatnonzero(new_tie)
    rows, tied = np.diff(group_starts, append=y.size), np.diff(tie_starts, append=y.size)
    # Ranks count from 1 within each group, and tied rows share their mean rank.
    ranks = np.repeat(tie_starts + (tied + 1) / 2, tied) - np.repeat(group_starts, rows)
    positives = np.add.reduceat(y, group_starts)
    wins = np.add.reduceat(ranks * y, group_starts) - positives * (positives + 1) / 2
    pairs = positives * (rows - positives)
    both = pairs > 0
    return wins[both] / pairs[both], rows[both]
