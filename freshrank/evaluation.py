"""How good a set of predicted probabilities was: ranking, loss and calibration."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# One prediction of exactly 0 or 1 that turns out wrong must not make the mean loss infinite.
_EPSILON = 1e-15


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
    by_p = np.argsort(p)
    y, p, groups = y[by_p], p[by_p], groups[by_p]
    by_user = np.argsort(groups, kind="stable")
    gaps = sum(part.rows * abs(part.mean_p - part.rate) for part in _sorted_curve(y, p, bins))
    return Quality(
        auc=_grouped_auc(y, p, np.zeros_like(groups)),
        user_auc=_grouped_auc(y[by_user], p[by_user], groups[by_user]),
        log_loss=float(log_losses(y, p).mean()),
        rate=float(y.mean()),
        mean_p=float(p.mean()),
        calibration_error=gaps / y.size,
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
    by_p = np.argsort(p)
    return _sorted_curve(y[by_p], p[by_p], bins) if y.size else []


def _checked(
    labels: ArrayLike, probabilities: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    y, p = np.asarray(labels, np.float64), np.asarray(probabilities, np.float64)
    if y.ndim != 1 or y.shape != p.shape:
        raise ValueError(f"need one probability for each label, not shapes {p.shape}, {y.shape}")
    if not ((y == 0) | (y == 1)).all():
        raise ValueError("labels must be 0 or 1")
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("probabilities must be between 0 and 1")
    return y, p


def _sorted_curve(
    y: NDArray[np.float64], p: NDArray[np.float64], bins: int
) -> list[CalibrationBin]:
    if bins < 1:
        raise ValueError("bins must be at least 1")
    starts = np.unique(np.searchsorted(p, p[np.arange(bins) * p.size // bins]))
    rows = np.diff(starts, append=p.size)
    mean_p, rate = np.add.reduceat(p, starts) / rows, np.add.reduceat(y, starts) / rows
    return list(map(CalibrationBin, rows.tolist(), mean_p.tolist(), rate.tolist()))


def _grouped_auc(
    y: NDArray[np.float64], p: NDArray[np.float64], groups: NDArray[np.int64]
) -> float | None:
    """The row-weighted mean of each group's Mann-Whitney AUC, for rows sorted by group, then p."""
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
    if not both.any():
        return None
    return float(np.average(wins[both] / pairs[both], weights=rows[both]))
