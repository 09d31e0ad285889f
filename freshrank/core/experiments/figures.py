"""What is reported of the feed and its arms. `docs/experiments.md` explains each field."""

from typing import Literal

import msgspec

from freshrank.core.training.roster import ArmState

Verdict = Literal["higher", "lower", "unclear", "too early", "mismatch"]
Direction = Literal["rising", "falling", "steady", "too early"]


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """How one rate differs from another, as a share of the other: 0.1 is 10% higher."""

    change: float | None = None  # None if the other is 0, or while it is too early
    low: float | None = None
    high: float | None = None  # None with a `low` means that there is no upper bound yet
    better: bool | None = None  # of a clear change in a kind that the objective weighs


class Difference(Change, frozen=True, kw_only=True):
    """An arm's rate against the control's. Its interval holds however often one looks."""

    verdict: Verdict = "too early"


class Trend(Change, frozen=True, kw_only=True):
    """The feed's recent rate against the one just before."""

    verdict: Direction = "too early"


class Result(msgspec.Struct, frozen=True):
    """How one arm has done in one test."""

    share: float
    users: int  # an estimate
    impressions: int
    rates: dict[str, float]  # by kind, for each impression
    differences: dict[str, Difference] = {}  # by kind; the control has none
    mismatch: bool = False  # it has clearly more or fewer users than its share should bring


class Comparison(msgspec.Struct, frozen=True):
    """One A/B test: a stretch of event time in which some arms kept their users and settings."""

    since_ms: int
    until_ms: int | None  # None while it runs
    ended_by: str  # such as "b was promoted"
    results: dict[str, Result]  # by arm, the control first


class ArmStatus(msgspec.Struct, frozen=True):
    """An arm's state, all that its users have done, and its result in the running test."""

    name: str
    model: str | None  # an external arm has none
    state: ArmState
    share: float  # of the users, now
    warm_up_left: int = 0
    log_loss: float | None = None  # of its ranker's recent click predictions, for all users
    failure: str = ""  # why it is failed or held
    impressions: int = 0
    feedback: dict[str, float] = {}  # by kind, the sum of the labels, less what was undone
    result: Result | None = None


class Series(msgspec.Struct, frozen=True):
    """The feed's rates in equal steps of event time, the oldest first."""

    start_ms: int
    step_ms: int
    impressions: list[int]
    rates: dict[str, list[float | None]]  # by kind; None where no label is known


class Feed(msgspec.Struct, frozen=True):
    """How all users respond, and whether that is changing."""

    until_ms: int = 0  # when the newest impression with a closed window was shown
    span_ms: int = 0  # `rates` go back so far, and `trends` compare them with as long before
    rates: dict[str, float] = {}  # by kind, for each impression
    trends: dict[str, Trend] = {}
    since_start: dict[str, Trend] = {}  # against the first tenth, while the feed is young
    history: list[Series] = []  # the longest first, and then the latest stretch in finer steps
    numeric: list[str] = []  # the kinds whose rate is a mean, and not a share


class Measured(msgspec.Struct, frozen=True):
    """All these figures, as the trainer reports them."""

    feed: Feed = Feed()
    tests: list[Comparison] = []  # the newest first
