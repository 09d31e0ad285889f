"""The figures that `freshrank status`, `/metrics`, the dashboard and `Learner.status` show."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from freshrank.core.experiments.figures import ArmStatus, Comparison, Feed, Measured
from freshrank.core.experiments.records import Totals
from freshrank.core.fit.findings import Fit
from freshrank.core.fit.meter import LEAST
from freshrank.core.serving.served_clicks import ServedClicks
from freshrank.core.training.progress import Learned, Tally
from freshrank.core.training.roster import Roster
from freshrank.runtime.notice import Notice
from freshrank.schema.assignment import BUCKETS


class Letter(msgspec.Struct, frozen=True):
    """A dead letter, without its excerpt, which may hold personal data."""

    reason: str
    topic: str
    partition: int
    offset: int


class Status(msgspec.Struct, frozen=True):
    """A whole deployment at one moment. `docs/cli.md` explains each field."""

    at_ms: int
    trainer_reported_ms: int  # 0 if none has
    model: str | None
    model_version: int
    learned: Learned
    skipped: dict[str, int]
    open_impressions: int
    log_loss: float | None
    relative_log_loss: float | None
    overall_log_loss: float | None
    losses: dict[str, float]  # by kind of feedback
    calibration: dict[str, float]  # by kind of feedback, predicted over observed
    served_calibration: float | None  # the same, of the p_click served in first place
    served_clicks: float  # the recent clicks on which that rests
    stopped: list[str]  # declared kinds
    users: int
    uniform_users: int
    items: int
    frequent_items: int
    dropped_updates: int
    click_outage: bool
    click_fall: float | None
    label_wait_ms: int
    items_with_attributes: float | None  # this and the next two are shares of recent traffic
    users_with_attributes: float | None
    join_rate: float | None
    misfits: list[str]
    feed: Feed = Feed()
    arms: list[ArmStatus] = []  # the control first; none unless `[arms]` has some
    tests: list[Comparison] = []  # the newest first

    # The defaults describe the embedded shell, which has no broker and no operator.
    lag: int = 0
    dead_letters: int = 0
    latest_dead_letters: list[Letter] | msgspec.UnsetType = []  # unset if they were not read
    partitions: int = 1
    live_partitions: int = 1
    live_trainer: bool = True
    trainers: int = 1  # that share the work
    paused: bool = False
    held: bool = False
    warm_up_left: int = 0
    drifts: int = 0
    last_drift_ms: int | None = None
    surfaces: list[str] = []
    waiting_for_lists: int = 0
    overdue_for_lists: int = 0
    rekeyed: bool = False
    copied: dict[str, int] = {}  # by cause
    rekeying_waits: str = ""
    stalls: list[str] = []
    notices: list[Notice] = []
    simulated: bool = False

    @classmethod
    def of(
        cls,
        tally: Tally,
        roster: Roster,
        measured: Measured,
        served: ServedClicks,
        fit: Fit,
        unmapped: Iterable[str] = (),
        **others: Any,
    ) -> Self:
        """With all that the trainer's tally holds, as it is now, but for `skipped`.

        `unmapped` has the mapping's own misfits.
        """
        others = {"trainer_reported_ms": others["at_ms"]} | others | fit.shares()
        arms = [_arm(name, roster, tally, measured) for name in roster.arms]
        if promoted := next((a for a in arms if a.name == roster.assignment.promoted), None):
            others["model"] = promoted.model
        overall = tally.summed_log_loss / tally.predictions if tally.predictions else None
        return cls(
            learned=copy.deepcopy(tally.learned),
            log_loss=tally.live_log_loss(),
            relative_log_loss=tally.relative_log_loss(),
            overall_log_loss=overall,
            losses=tally.live_losses(),
            calibration=tally.calibration(),
            served_calibration=served.calibration,
            served_clicks=served.observed,
            stopped=list(tally.stopped),
            click_fall=tally.click_fall,
            label_wait_ms=tally.label_wait_ms,
            misfits=[*unmapped, *fit.misfits(LEAST)],
            feed=measured.feed,
            arms=arms,
            tests=measured.tests,
            **others,
        )


def _arm(name: str, roster: Roster, tally: Tally, measured: Measured) -> ArmStatus:
    ranker, totals = roster.ranker(name), tally.experiments.totals.get(name, Totals())
    running = next((test.results for test in measured.tests if test.until_ms is None), {})
    return ArmStatus(
        name,
        model=ranker.fingerprint["model"] if ranker else None,
        state=roster.state(name),
        share=int((roster.assignment.owners() == name).sum()) / BUCKETS,
        warm_up_left=roster.arms[name].warm_up_left,
        log_loss=ranker.tally.live_log_loss() if ranker else None,
        failure=roster.trouble(name),
        impressions=totals.impressions,
        feedback=dict(totals.feedback),
        result=running.get(name),
    )
