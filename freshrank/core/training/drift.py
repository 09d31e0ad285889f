"""Reports when the click loss rises for good, through River's ADWIN."""

import numpy as np
from river.drift import ADWIN

from freshrank.kernels.columns import Array

_ROWS_PER_POINT = 16


class Drift:
    """It starts afresh with each trainer, since River's state could only be pickled."""

    def __init__(self) -> None:
        self._detector = ADWIN()
        self._rest: Array = np.zeros(0)

    def rises(self, losses: Array) -> list[tuple[float, float]]:
        """The mean loss before and after each rise that these labels reveal."""
        losses = np.concatenate([self._rest, losses[np.isfinite(losses)]])
        whole, self._rest = np.split(losses, [len(losses) // _ROWS_PER_POINT * _ROWS_PER_POINT])
        detector, found = self._detector, []
        for point in whole.reshape(-1, _ROWS_PER_POINT).sum(1).tolist():
            before = detector.estimation
            detector.update(point)
            if detector.drift_detected and detector.estimation > before:
                found.append((before / _ROWS_PER_POINT, detector.estimation / _ROWS_PER_POINT))
        return found
