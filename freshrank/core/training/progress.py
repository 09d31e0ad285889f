"""How far the trainer has got, as checkpoints and status reports state it."""

import math
from collections.abc import Sequence

import msgspec

from freshrank.core.experiments.records import Records
from freshrank.schema.heads import BUILT_IN, Heads

_CALIBRATION_MEMORY = _LOSS_MEMORY = 10_000  # impressions
_COST_MEMORY = 1000  # clicks


class Learned(msgspec.Struct):
    """Counts of the events that the model has trained on. Feedback that is undone stays counted."""

    impressions: int = 0
    clicks: int = 0
    dislikes: int = 0
    actions: dict[str, int] = {}  # by declared kind, once it has had any
    undos: int = 0  # of any kind

    @property
    def events(self) -> int:
        return self.impressions + sum(self.by_kind().values()) + self.undos

    def by_kind(self) -> dict[str, int]:
        return {"click": self.clicks, "dislike": self.dislikes} | self.actions


class Tally(msgspec.Struct):
    """The trainer's running figures: counts, losses, calibration and the state of its guards."""

    learned: Learned = msgspec.field(default_factory=Learned)
    log_loss: float | None = None  # of recent click predictions, each made before its label
    summed_log_loss: float = 0.0  # of all of them
    predictions: int = 0
    skipped: dict[str, int] = {}  # impressions and labels, by reason
    rates: dict[str, tuple[float, float]] = {}  # by head, decayed sums: predicted and observed
    click_rate: float = 0.0  # over the same labels as `log_loss`
    click_cost: float = 0.0  # what a click has lately added to its row's loss
    click_fall: float | None = None  # after a sudden fall, the rate as a share of what it was
    label_wait_ms: int = 0  # beyond the window, for late feedback
    losses: dict[str, tuple[float, float]] = {}  # by kind but clicks, decayed: loss and its divisor
    stopped: list[str] = []  # the declared kinds whose feedback has stopped, or has never come
    began_at: dict[str, int] = {}  # by part of the model, the impressions learned without it
    experiments: Records = msgspec.field(default_factory=Records)

    def score(self, rows: int, loss: float, clicks: int, cost: float, late_clicks: int) -> None:
        """Add labels to the log-loss; `cost` is what their clicks added to it.

        A late click was first scored as none, which flatters the loss. Its prediction is gone, so
        it is charged what the other clicks have cost.
        """
        if clicks:
            weight = min(clicks / _COST_MEMORY, 1) if self.click_cost else 1
            self.click_cost += weight * (cost / clicks - self.click_cost)
        loss += late_clicks * self.click_cost
        self.summed_log_loss += loss
        self.predictions += rows
        if span := max(min(self.predictions, _LOSS_MEMORY), rows):
            kept = 1 - rows / span
            self.log_loss = max(kept * (self.log_loss or 0) + loss / span, 0)
            self.click_rate = max(kept * self.click_rate + (clicks + late_clicks) / span, 0)

    def add_loss(self, kind: str, rows: float, loss: float, divisor: float) -> None:
        kept, before = math.exp(-rows / _LOSS_MEMORY), self.losses.get(kind, (0, 0))
        self.losses[kind] = kept * before[0] + loss, kept * before[1] + divisor

    def keep_kinds(self, heads: Heads) -> None:
        """Drop the live figures of all other kinds. Their counts stay."""
        names = {head.name for head in heads}
        self.rates = {name: sums for name, sums in self.rates.items() if name in names}
        self.losses = {name: sums for name, sums in self.losses.items() if name in names}
        self.stopped = [name for name in self.stopped if name in names]

    def live_log_loss(self) -> float | None:
        """None after a fall in clicks: with fewer of them, any model's loss looks better."""
        return self.log_loss if self.click_fall is None else None

    def live_losses(self) -> dict[str, float]:
        """By kind: the log-loss or, for a number, the Poisson deviance over the mean label.

        A kind whose labels cannot be believed now is left out.
        """
        losses = {"click": self.live_log_loss()}
        losses |= {kind: loss / divisor for kind, (loss, divisor) in self.losses.items() if divisor}
        return {k: loss for k, loss in losses.items() if loss is not None and k not in self.stopped}

    def relative_log_loss(self) -> float | None:
        """Over the loss of always predicting the click rate (normalised entropy)."""
        if self.log_loss is None or not 0 < (rate := self.click_rate) < 1:
            return None
        return self.log_loss / -(rate * math.log(rate) + (1 - rate) * math.log(1 - rate))

    def calibrate(
        self,
        rows: int,
        predicted: Sequence[float],
        observed: Sequence[float],
        heads: Heads = BUILT_IN,
    ) -> None:
        kept = math.exp(-rows / _CALIBRATION_MEMORY)
        for (head, _), expected, seen in zip(heads, predicted, observed, strict=True):
            before = self.rates.get(head, (0, 0))
            self.rates[head] = kept * before[0] + expected, kept * before[1] + seen

    def calibration(self) -> dict[str, float]:
        """Recently predicted over recently observed, for each head that has had feedback."""
        return {head: sums[0] / sums[1] for head, sums in self.rates.items() if sums[1] >= 0.5}

    def skip(self, reason: str, events: int) -> None:
        if events:
            self.skipped[reason] = self.skipped.get(reason, 0) + events


class Cursor(msgspec.Struct, frozen=True):
    """A position in one partition of the examples."""

    offset: int = 0
    steps: int = 0  # already learned, of the batch at that offset
