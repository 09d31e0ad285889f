"""From a contest's predictions to its figures. These records are also the `--json` output."""

from dataclasses import dataclass

import numpy as np

from freshrank.embedded.slate_quality import slate_figures
from freshrank.embedded.slate_scoring import in_slates
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import CalibrationBin
from freshrank.replay.comparison.bootstrap import (
    RESAMPLES,
    Estimate,
    draws,
    estimate,
    mean_draws,
    means_by_user,
    resample,
)
from freshrank.replay.comparison.classes import UserClass
from freshrank.replay.comparison.contenders import BASELINE, FROZEN, NIGHTLY
from freshrank.replay.comparison.contest import Outcome
from freshrank.replay.comparison.curves import (
    Entry,
    MeanStretch,
    Stretch,
    calibration,
    is_numeric,
    learning_curve,
)
from freshrank.replay.comparison.logged_scores import Baseline, as_shares
from freshrank.replay.comparison.position_bias import favoured
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import CLICK_HEAD

# 1 for a figure that is better when higher, and -1 for one that is better when lower.
BETTER = {"slate_auc": 1, "ndcg": 1, "auc": 1, "log_loss": -1, "rmse": -1}


@dataclass(frozen=True)
class Standing:
    """One contender's figures for a binary kind.

    A difference is this contender's figure minus the chosen model's, which itself has none.
    """

    auc: Estimate
    log_loss: Estimate
    slate_auc: Estimate
    ndcg: Estimate
    auc_difference: Estimate | None
    log_loss_difference: Estimate | None
    slate_auc_difference: Estimate | None
    ndcg_difference: Estimate | None


@dataclass(frozen=True)
class MeanStanding:
    """One contender's figures for a numeric kind, with differences as in `Standing`."""

    mean_predicted: Estimate
    rmse: Estimate
    mean_predicted_difference: Estimate | None
    rmse_difference: Estimate | None


@dataclass(frozen=True)
class Lead:
    """The two best on a figure, and the first's minus the second's. Copies do not count."""

    best: str
    second: str
    difference: Estimate


@dataclass(frozen=True)
class Group:
    """Some of the rows, and how each contender that predicted them all did.

    `mean` is that of their labels. `rows_in_slates` counts those that share their user and time
    with another, and `slates` the slates that have both labels.
    """

    rows: int
    users: int
    positives: int
    rows_in_slates: int
    slates: int
    mean: float | None
    contenders: dict[str, Standing | MeanStanding]
    leads: dict[str, Lead]  # by figure

    def figure(self, contender: str, name: str) -> Estimate:
        found: Estimate = getattr(self.contenders[contender], name)
        return found

    def difference(self, contender: str, name: str) -> Estimate | None:
        found: Estimate | None = getattr(self.contenders[contender], f"{name}_difference")
        return found


@dataclass(frozen=True)
class Results:
    """The comparison for one kind of feedback. The curves are by contender."""

    numeric: bool
    groups: dict[str, Group]
    favoured: dict[str, list[str]]  # over whom, by position bias in slates
    learning: dict[str, list[Stretch | MeanStretch]]
    calibration: dict[str, list[CalibrationBin]]


@dataclass(frozen=True)
class Comparison:
    """The results for each kind of feedback. `feedback` has the declared kinds, by name."""

    chosen: str
    resamples: int
    baseline: Baseline | None
    has_positions: bool
    click: Results
    dislike: Results | None
    feedback: dict[str, Results]

    def by_label(self) -> dict[str, Results]:
        dislike = {"dislike": self.dislike} if self.dislike else {}
        return {"click": self.click} | dislike | self.feedback


def judge(outcome: Outcome, seed: int) -> Comparison:
    weights, baseline = resample(int(outcome.user.max()) + 1, seed), None
    has_positions = bool((outcome.position != NO_POSITION).any())
    compared = np.ones(len(outcome.user), bool)
    if outcome.baseline is not None:
        scores, clicks = outcome.ranked[BASELINE][:, CLICK_HEAD], outcome.labels["click"]
        baseline = Baseline.of(outcome.baseline, scores, clicks)
        compared = compared if baseline.flaw else ~np.isnan(scores)
    results, groups, slate = {}, _groups(outcome, compared), outcome.slate[compared]
    place = (outcome.position if has_positions else outcome.rows)[compared]
    for head, (label, y) in enumerate(outcome.labels.items()):
        entries = _entries(outcome, head, baseline)
        drawn = {name: own.of(compared) for name, own in entries.items()}
        results[label] = Results(
            numeric=is_numeric(y),
            groups={
                name: _group(outcome, y, entries, weights, rows) for name, rows in groups.items()
            },
            favoured=favoured({name: x.ranked for name, x in drawn.items()}, slate, place),
            learning={name: learning_curve(y[compared], x, slate) for name, x in drawn.items()},
            calibration={
                name: calibration(y[compared], x)
                for name, x in drawn.items()
                if not (x.is_order_only or np.isnan(x.logged).all())
            },
        )
    click, dislike = results.pop("click"), results.pop("dislike", None)
    chosen = next(iter(outcome.predicted))
    return Comparison(chosen, RESAMPLES, baseline, has_positions, click, dislike, results)


def _entries(outcome: Outcome, head: int, baseline: Baseline | None) -> dict[str, Entry]:
    """Of those who said anything of this kind."""
    entries = {}
    for name, own in outcome.ranked.items():
        if np.isnan(ranked := own[:, head]).all():
            continue
        if name != BASELINE:
            entries[name] = Entry(outcome.predicted[name][:, head], ranked)
        elif baseline and not baseline.flaw:
            is_chance = head == CLICK_HEAD and baseline.are_probabilities
            entries[name] = Entry(ranked if is_chance else as_shares(ranked), ranked, not is_chance)
    return entries


def _groups(outcome: Outcome, compared: Array) -> dict[str, Array]:
    """Each has only the `compared` rows, except the one that judges `nightly`, which needs no
    baseline's score."""
    nightly = outcome.predicted.get(NIGHTLY)
    later = compared[:0] if nightly is None else ~np.isnan(nightly[:, CLICK_HEAD])
    return {
        "all": compared,
        **({"after_first_day": later} if later.any() else {}),
        "second_half": compared & outcome.second_half,
        "uniform_users": compared & (outcome.user_class == UserClass.UNIFORM),
        "non_uniform_users": compared & (outcome.user_class == UserClass.NON_UNIFORM),
        "unknown_users": compared & (outcome.user_class == UserClass.UNKNOWN),
        "high_frequency_items": compared & outcome.frequent_item,
        "low_frequency_items": compared & ~outcome.frequent_item,
    }


def _group(
    outcome: Outcome, y: Array, entries: dict[str, Entry], weights: Array, rows: Array
) -> Group:
    y, user, slate = y[rows], outcome.user[rows], outcome.slate[rows]
    owners = user[:0]  # of the slates that have both labels
    drawn: dict[str, dict[str, Array]] = {}
    for name, entry in entries.items():
        if np.isnan(p := entry.logged[rows]).any():
            continue
        if is_numeric(y):
            drawn[name] = mean_draws(y, p, user, weights)._asdict()
            continue
        own, slates = draws(y, p, user, weights), slate_figures(y, entry.ranked[rows], slate)
        owners = user[slates.row]
        slate_auc, ndcg = means_by_user([slates.auc, slates.ndcg], owners, weights)
        loss = own.log_loss * np.nan if entry.is_order_only else own.log_loss
        drawn[name] = {"auc": own.auc, "log_loss": loss, "slate_auc": slate_auc, "ndcg": ndcg}

    users, slate_users = len(np.unique(user)), len(np.unique(owners))

    def estimated(figure: str, values: Array) -> Estimate:
        return estimate(values, slate_users if figure in ("slate_auc", "ndcg") else users)

    chosen, kind = next(iter(drawn.values())), MeanStanding if is_numeric(y) else Standing
    standings: dict[str, Standing | MeanStanding] = {}
    for name, figures in drawn.items():
        fields: dict[str, Estimate | None] = {}
        for figure, values in figures.items():
            difference = None if figures is chosen else estimated(figure, values - chosen[figure])
            fields |= {figure: estimated(figure, values), f"{figure}_difference": difference}
        standings[name] = kind(**fields)  # type: ignore[arg-type]
    leads = {}
    for figure in (figure for figure in chosen if figure in BETTER):
        rivals = {name: own[figure] for name, own in drawn.items() if name not in (FROZEN, NIGHTLY)}
        if len(ranking := in_order({x: own[0] for x, own in rivals.items()}, figure)) > 1:
            best, second = ranking[:2]
            leads[figure] = Lead(best, second, estimated(figure, rivals[best] - rivals[second]))
    mean = float(y.mean(dtype=np.float64)) if len(y) else None
    sizes = len(y), users, int(np.count_nonzero(y)), len(in_slates(slate)), len(owners)
    return Group(*sizes, mean, standings, leads)


def in_order(values: dict[str, float | None], figure: str) -> list[str]:
    """Those who have the figure, the best first."""
    defined = {name: x for name, x in values.items() if x is not None and not np.isnan(x)}
    return sorted(defined, key=lambda name: -BETTER[figure] * defined[name])
