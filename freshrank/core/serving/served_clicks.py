"""The sums behind the served calibration. Clients read them in reports, and load no Numba."""

from collections.abc import Iterable
from typing import NamedTuple

_FEWEST_CLICKS = 10


class ServedClicks(NamedTuple):
    """Decayed sums over the first places of served lists that were then shown."""

    predicted: float = 0.0
    observed: float = 0.0

    @staticmethod
    def total(parts: Iterable["ServedClicks"]) -> "ServedClicks":
        return ServedClicks(*map(sum, zip(*parts, strict=True)))

    @property
    def calibration(self) -> float | None:
        """Predicted over observed, once there is enough of either to tell."""
        return self.predicted / max(self.observed, 1) if max(self) >= _FEWEST_CLICKS else None
