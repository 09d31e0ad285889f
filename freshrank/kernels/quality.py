"""How good a set of predicted probabilities was: ranking, loss and calibration."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# One prediction of exactly 0 or 1 that turns out wrong must not make the mean loss infinite.
_EPSILON = 1e-15
_BLOCK_ROWS = 1 << 16
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")

_Labels = NDArray[np.bool_]
_Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Quality:
    """The figures by which predicted probabilities are judged.

    A figure is None where it is undefined: all with no rows, `auc` with one class.

    `auc` compares rows of any users and times, so knowing who clicks, and when, raises it too.
    `slate_auc` and `ndcg` measure the order alone: they are means over the `slates` that have both
    labels, a slate being the rows of one user and time. `rate` is the observed share of positives,
    to compare with `mean_p`. `calibration_error` is the mean gap between the two over the bins of
    `calibration_curve`.
    """

    auc: float | None
    log_loss: float | None
    rate: float | None
    mean_p: float | None
    calibration_error: float | None
    slate_auc: float | None = None
    ndcg: float | None = None
    slates: int = 0


@dataclass(frozen=True)
class CalibrationBin:
    """Rows with similar predictions: what was predicted for them, and what happened."""

    rows: int
    mean_p: float
    rate: float


def measure(labels: ArrayLike, probabilities: ArrayLike, *, bins: int = 10) -> Quality:
    """Judge `probabilities` against 0/1 `labels`, with no regard to slates."""
    y, p = _checked(labels, probabilities)
    if not y.size:
        return Quality(None, None, None, None, None)
    # No more than two arrays as long as the log are made at a time: it may be a very long one.
    ranked, positives = _sorted(y, p)
    curve = _curve(ranked, positives, bins)
    return Quality(
        auc=_auc(ranked, positives),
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
