"""A contender's figures along the log, and its calibration."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.embedded.figures import measure_means
from freshrank.embedded.slate_quality import slate_figures
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import CalibrationBin, calibration_curve, measure

_MAX_STRETCHES, _MIN_STRETCH_ROWS = 20, 100
_BINS = 10


class Entry(NamedTuple):
    """What one contender said of one kind of feedback. NaN where it said nothing."""

    logged: Array  # [rows]
    ranked: Array  # [rows]
    is_order_only: bool = False  # they are between 0 and 1, but no probabilities

    def of(self, rows: Array) -> "Entry":
        return self._replace(logged=self.logged[rows], ranked=self.ranked[rows])


@dataclass(frozen=True)
class Stretch:
    """The figures of the rows from `start` up to `stop`, in the order shown.

    Log-loss falls by itself when the rate nears 0 or 1. `relative_log_loss` is over that of a
    constant which knows the stretch's rate, so that stretches can be compared.
    """

    start: int
    stop: int
    auc: float | None = None
    log_loss: float | None = None
    relative_log_loss: float | None = None
    slate_auc: float | None = None


@dataclass(frozen=True)
class MeanStretch:
    """A `Stretch` of a numeric kind."""

    start: int
    stop: int
    rmse: float | None = None
    r2: float | None = None


def is_numeric(labels: Array) -> bool:
    return bool(labels.dtype != bool)


def learning_curve(y: Array, entry: Entry, slate: Array) -> list[Stretch | MeanStretch]:
    """An even number of stretches, so that one begins where the frozen copy stops learning."""
    count = max(min(len(y) // _MIN_STRETCH_ROWS, _MAX_STRETCHES) // 2 * 2, 1)
    curve: list[Stretch | MeanStretch] = []
    for number in range(count):
        rows = slice(len(y) * number // count, len(y) * (number + 1) // count)
        if np.isnan(entry.logged[rows]).any():
            curve.append((MeanStretch if is_numeric(y) else Stretch)(rows.start, rows.stop))
        elif is_numeric(y):
            means = measure_means(y[rows], entry.logged[rows])
            curve.append(MeanStretch(rows.start, rows.stop, means.rmse, means.r2))
        else:
            curve.append(_stretch(y, entry, slate, rows))
    return curve


def calibration(y: Array, entry: Entry) -> list[CalibrationBin]:
    """For a number, `mean_p` is the predicted mean and `rate` the observed."""
    has_one = ~np.isnan(entry.logged)
    y, p = y[has_one], entry.logged[has_one]
    if not is_numeric(y):
        return calibration_curve(y, p)
    edges = np.unique(np.sort(p)[np.arange(_BINS) * len(p) // _BINS])
    bins = edges.searchsorted(p, side="right") - 1
    rows = np.bincount(bins)
    means = ((np.bincount(bins, column) / rows).tolist() for column in (p, y))
    return list(map(CalibrationBin, rows.tolist(), *means))


def _stretch(y: Array, entry: Entry, slate: Array, rows: slice) -> Stretch:
    y = y[rows]
    own, slates = measure(y, entry.logged[rows]), slate_figures(y, entry.ranked[rows], slate[rows])
    loss, relative = None if entry.is_order_only else own.log_loss, None
    if loss is not None and (rate := float(y.mean())) not in (0, 1):
        relative = loss / -float(rate * np.log(rate) + (1 - rate) * np.log1p(-rate))
    slate_auc = float(slates.auc.mean()) if len(slates.auc) else None
    return Stretch(rows.start, rows.stop, own.auc, loss, relative, slate_auc)
