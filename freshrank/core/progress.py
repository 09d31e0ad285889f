"""How far the trainer has got, as checkpoints and status reports state it."""

import msgspec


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
    skipped: dict[str, int] = {}  # impressions and labels, by reason

    def skip(self, reason: str, events: int) -> None:
        if events:
            self.skipped[reason] = self.skipped.get(reason, 0) + events


class Cursor(msgspec.Struct, frozen=True):
    """A place in one partition of the examples."""

    offset: int = 0
    steps: int = 0  # already learned, of the batch at that offset
