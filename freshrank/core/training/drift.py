"""Reports when a head's loss rises for good, through River's ADWIN."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.schema.heads import Head, Heads

_ROWS_PER_POINT = 16
_FIRST_VALUES = 100  # above 0, before which a head is still finding its level
_LARGEST = 10.0  # times their median, at which a number is clipped


class Rise(NamedTuple):
    """A lasting rise in the mean loss of one kind of feedback."""

    kind: str
    before: float
    after: float


class Drift:
    """A drift detector for each head.

    It starts afresh with each trainer, since River's state could only be pickled.
    """

    def __init__(self, heads: Heads) -> None:
        self._watches = [_Watch(head) for head in heads]

    def rises(self, predicted: Array, labels: Array) -> list[Rise]:
        """Those that these labels reveal. Both are [rows, heads], with NaN where unknown."""
        columns = zip(self._watches, predicted.T, labels.T, strict=True)
        return [rise for watch, *own in columns for rise in watch.rises(*own)]


class _Watch:
    def __init__(self, head: Head) -> None:
        from river.drift import ADWIN  # and with it much of SciPy, which a worker has no use for

        self._head = head
        self._detector = ADWIN()
        self._first: list[float] = []
        self._scale = 0.0
        self._rest: Array = np.zeros(0)

    def rises(self, predicted: Array, labels: Array) -> list[Rise]:
        if not self._scale:
            hits = np.flatnonzero(labels > 0)[: _FIRST_VALUES - len(self._first)]
            self._first += labels[hits].tolist()
            if len(self._first) < _FIRST_VALUES:
                return []
            self._scale = float(np.median(self._first))
            predicted, labels = predicted[hits[-1] + 1 :], labels[hits[-1] + 1 :]
        losses = self._losses(predicted, labels)
        losses = np.concatenate([self._rest, losses[np.isfinite(losses + labels)]])
        whole, self._rest = np.split(losses, [len(losses) // _ROWS_PER_POINT * _ROWS_PER_POINT])
        detector, found = self._detector, []
        for point in whole.reshape(-1, _ROWS_PER_POINT).sum(1).tolist():
            before = detector.estimation
            detector.update(point)
            if detector.drift_detected and detector.estimation > before:
                means = before / _ROWS_PER_POINT, detector.estimation / _ROWS_PER_POINT
                found.append(Rise(self._head.name, *means))
        return found

    def _losses(self, predicted: Array, labels: Array) -> Array:
        """Log-loss; for a number, that of a geometric distribution with the predicted mean."""
        if not self._head.numeric:
            return np.asarray(-np.log(np.where(labels > 0, predicted, 1 - predicted)))
        mean, value = (predicted / self._scale).clip(1e-9), (labels / self._scale).clip(0, _LARGEST)
        return np.asarray(np.log1p(mean) + value * np.log1p(1 / mean))
