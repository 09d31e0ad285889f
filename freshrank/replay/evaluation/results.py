"""Each contender's estimates, or the reason why the log cannot give them."""

from dataclasses import dataclass, field, replace

import numpy as np

from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.replay.comparison.contenders import BASELINE
from freshrank.replay.evaluation.choices import Choices, Lists
from freshrank.replay.evaluation.design import Among, Design, Kind
from freshrank.replay.evaluation.estimators import (
    NOT_CHOSEN,
    Estimates,
    Interval,
    Sample,
    Weighting,
)
from freshrank.schema.heads import CLICK_HEAD, Heads

MIN_EFFECTIVE_ROWS, MIN_USERS = 100, 30
MIN_EVENTS = 10  # of a kind, on the rows that agree with a contender
MIN_EXPLORED_CLICKS = 30  # at each top place
_MEAN_ERRORS, _MEAN_SLACK = 3.5, 0.01  # by which the weights' mean may differ from 1


@dataclass(frozen=True)
class Rate(Interval):
    """One estimator's rate, or mean for a numeric kind, and how far above the logged one it is."""

    difference: Interval


@dataclass(frozen=True)
class Result:
    """One contender. It has either a `refusal`, or `rates` for each kind that is common enough."""

    refusal: str | None = None
    effective_sample_size: float | None = None
    mean_weight: float | None = None
    rates: dict[str, dict[str, Rate]] = field(default_factory=dict)  # by kind, then by estimator
    # By kind: the chosen model's doubly robust estimate, less this one's.
    model_lead: dict[str, Interval] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """All that `evaluate` finds. The chosen model is the first contender."""

    design: Kind
    among: Among
    top: int
    slates: int
    users: int
    logged: dict[str, Interval]  # for each kind that the log has
    contenders: dict[str, Result]
    notes: list[str]
    misfits: list[str] = field(default_factory=list)  # as a replay reports them


def judge(design: Design, lists: Lists, heads: Heads) -> Evaluation:
    """Raises if the log is too small to say anything."""
    model, slates = next(iter(lists.choices)), design.slates
    whole = _Judge(design, lists, heads, lists.choices[model].judged)
    if (users := whole.users) < MIN_USERS:
        raise FreshrankError(
            f"only {users} users have slates that can be judged, and an interval takes "
            f"{MIN_USERS}; give a longer log"
        )
    results, faults, notes = {}, [], list(design.notes)
    for name, choices in lists.choices.items():
        is_same = np.array_equal(choices.judged, whole.judged)
        own = whole if is_same else _Judge(design, lists, heads, choices.judged)
        results[name], is_fault = own.result(choices, None if name == model else model)
        faults += [name] * is_fault
        if results[name].rates and not is_same:
            notes.append(
                f"{name} is judged on {own.slates:,} of the slates, and its differences are from "
                "the logged order and the model on those."
            )
    if faults:
        why = f"the weights of {faults[0]} show that the chances are wrong"
        if faults == [BASELINE]:
            why = (
                "the logged order follows your baseline more than its chances allow. Log the true "
                "chances or, if those scores hold the random draw itself, leave out --baseline"
            )
        results = {
            name: x if x.refusal else replace(x, refusal=why, rates={}, model_lead={})
            for name, x in results.items()
        }
    top = min(design.top, int(slates.place.max()) + 1)
    return Evaluation(
        design.kind, design.among, top, whole.slates, users, whole.logged(), results, notes
    )


class _Judge:
    """Judges contenders on some of the slates."""

    def __init__(self, design: Design, lists: Lists, heads: Heads, judged: Array) -> None:
        self._design, self._lists, self.judged, slates = design, lists, judged, design.slates
        self._kinds = {
            at: head
            for at, head in enumerate(heads)
            if at == CLICK_HEAD or lists.feedback[:, at].any()
        }
        is_top = judged & (slates.place < design.top)
        # A logged position may be any number, and only freshrank's lists need those below the top.
        place = slates.place if design.kind == "explored" else slates.place.clip(max=design.top)
        self._sample = Sample(slates.user, place, is_top)
        self.slates = int(np.count_nonzero(judged & (slates.rank == 0)))
        self.users = len(np.unique(slates.user[is_top]))
        if design.kind == "explored":
            explored, clicks = np.flatnonzero(~np.isnan(slates.propensity)), lists.feedback[:, 0]
            by_place = np.bincount(slates.place[explored], clicks[explored], design.top)
            if (
                least := by_place[: min(design.top, slates.size.max())].min()
            ) < MIN_EXPLORED_CLICKS:
                raise FreshrankError(
                    f"at one of the top places, the explored entries got only {least:.0f} clicks, "
                    f"and it takes {MIN_EXPLORED_CLICKS} to tell what a place is worth. Give a "
                    "longer log, lower --top, or raise explore_share and collect a new one"
                )
            self._sample.measure_attention(explored, clicks)

    def logged(self) -> dict[str, Interval]:
        return {
            head.name: self._sample.logged(self._lists.feedback[:, at]).interval(*self._range(at))
            for at, head in self._kinds.items()
        }

    def result(self, choices: Choices, model: str | None) -> tuple[Result, bool]:
        """And whether it shows that the log's chances are wrong. `model` is compared with it."""
        if self.users < MIN_USERS:
            return Result(f"it has scores for the slates of only {self.users} users"), False
        weighting = self._weighting(choices)
        refusal, is_fault = self._refusal(weighting)
        result = Result(refusal, weighting.effective_rows, float(weighting.mean.draws[0]))
        if refusal:
            return result, is_fault
        estimates = self._estimates(choices, weighting)
        for at, own in estimates.items():
            logged = self._sample.logged(self._lists.feedback[:, at])
            result.rates[self._kinds[at].name] = {
                name: Rate(
                    **vars(x.interval(*self._range(at))), difference=x.minus(logged).interval()
                )
                for name, x in own._asdict().items()
            }
        if model and not self._refusal(ours := self._weighting(self._lists.choices[model]))[0]:
            for at, own in self._estimates(self._lists.choices[model], ours).items():
                if at in estimates:
                    lead = own.doubly_robust.minus(estimates[at].doubly_robust)
                    result.model_lead[self._kinds[at].name] = lead.interval()
        return result, False

    def _range(self, at: int) -> tuple[float, float]:
        return 0, np.inf if self._kinds[at].numeric else 1

    def _weighting(self, choices: Choices) -> Weighting:
        agrees = self.judged
        if self._design.kind != "explored":
            agrees = agrees & (choices.place == self._design.slates.place)
        chosen = np.where(agrees, choices.place, NOT_CHOSEN)
        return Weighting(self._sample, chosen, self._design.chance)

    def _estimates(self, choices: Choices, weighting: Weighting) -> dict[int, Estimates]:
        _, predicted, feedback = self._lists
        return {
            at: weighting.estimates(feedback[:, at], predicted[:, at], choices.expected[:, at])
            for at in self._kinds
            if np.count_nonzero(feedback[weighting.rows, at]) >= MIN_EVENTS
        }

    def _refusal(self, weighting: Weighting) -> tuple[str | None, bool]:
        kind, mean = self._design.kind, float(weighting.mean.draws[0])
        more = "raise explore_share" if kind == "explored" else "raise --top"
        rows, users = weighting.effective_rows, weighting.effective_users
        is_off = abs(mean - 1) > _MEAN_ERRORS * weighting.mean.error + _MEAN_SLACK
        if is_off and len(weighting.rows) >= MIN_EFFECTIVE_ROWS:
            found = f"its weights average {mean:.2f}, not 1, so "
            if kind == "shuffled":
                return found + "the logged order was not uniformly random; log true chances", True
            if mean > 1:
                return found + (
                    "the propensities are too small; each must be the chance of that item at that "
                    "position"
                    + (", given the slate's items" if kind == "reordered" else " for that user")
                ), True
            return found + (
                f"about {1 - mean:.0%} of its choices lie outside the log's support: the logger "
                "never made them, or too seldom, or its propensities are too large. Log more, with "
                "a chance for every item at every place"
            ), False
        if rows < MIN_EFFECTIVE_ROWS or users < MIN_USERS or is_off:
            return (
                f"the log seldom made its choices: their effective sample is {rows:,.0f} rows of "
                f"{users:,.0f} users, and it takes {MIN_EFFECTIVE_ROWS} of {MIN_USERS}. Give a "
                f"longer log, or {more}"
            ), False
        return None, False
