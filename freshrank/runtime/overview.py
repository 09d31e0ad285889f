"""A whole deployment at one moment, in the figures that `/metrics` and the dashboard show."""

import msgspec

from freshrank.core.training.progress import Learned
from freshrank.runtime.notice import Notice


class Letter(msgspec.Struct, frozen=True):
    """A dead letter, without its excerpt, which may hold personal data."""

    reason: str
    topic: str
    partition: int
    offset: int


class Overview(msgspec.Struct, frozen=True):
    at_ms: int
    model: str | None
    model_version: int
    learned: Learned
    skipped: dict[str, int]
    open_impressions: int
    log_loss: float | None
    relative_log_loss: float | None
    calibration: dict[str, float]  # by head, predicted over observed
    users: int
    uniform_users: int
    items: int
    frequent_items: int
    dropped_updates: int
    click_outage: bool
    click_fall: float | None
    label_wait_ms: int

    # The defaults describe the embedded shell, which has no broker and no operator.
    lag: int = 0
    dead_letters: int = 0
    latest_dead_letters: list[Letter] = []
    partitions: int = 1
    live_partitions: int = 1
    live_trainer: bool = True
    paused: bool = False
    held: bool = False
    drifts: int = 0
    stalls: list[str] = []
    notices: list[Notice] = []
    simulated: bool = False
