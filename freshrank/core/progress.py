"""How far the trainer has got, as checkpoints and status reports state it."""

import math
from collections.abc import Sequence

import msgspec

_CALIBRATION_MEMORY = 10_000  # impressions


class Learned(msgspec.Struct):
    """The shown items and the labels that the model has trained on."""

    impressions: int = 0
    clicks: int = 0
    dislikes: int = 0

    @property
    def events(self) -> int:
        return self.impressions + self.clicks + self.dislikes


class Tally(msgspec.Struct):
    learned: Learned = msgspec.field(default_factory=Learned)
    log_loss: float | None = None  # of recent click predictions, each made before its label
    summed_log_loss: float = 0.0  # of all of them
    predictions: int = 0
    skipped: dict[str, int] = {}  # impressions and labels, by reason
    rates: dict[str, tuple[float, float]] = {}  # by head, decayed sums: predicted and observed

    def calibrate(self, rows: int, predicted: Sequence[float], observed: Sequence[int]) -> None:
        kept = math.exp(-rows / _CALIBRATION_MEMORY)
        for head, expected, seen in zip(("click", "dislike"), predicted, observed, strict=True):
            before = self.rates.get(head, (0, 0))
            self.rates[head] = kept * before[0] + expected, kept * before[1] + seen

    def calibration(self) -> dict[str, float]:
        """Recently predicted over recently observed, for each head that has had feedback."""
        return {head: sums[0] / sums[1] for head, sums in self.rates.items() if sums[1] >= 0.5}

    def skip(self, reason: str, events: int) -> None:
        if events:
            self.skipped[reason] = self.skipped.get(reason, 0) + events


class Cursor(msgspec.Struct, frozen=True):
    """A place in one partition of the examples."""

    offset: int = 0
    steps: int = 0  # already learned, of the batch at that offset
