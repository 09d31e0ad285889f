"""What a comparison shows, in plain words, whoever has won."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from freshrank.replay.comparison.bootstrap import Estimate
from freshrank.replay.comparison.contenders import (
    BASELINE,
    BLIND,
    FROZEN,
    NIGHTLY,
    POPULARITY,
    RIVER,
)
from freshrank.replay.comparison.logged_scores import Baseline
from freshrank.replay.comparison.results import BETTER, Comparison, Group, Results, in_order
from freshrank.replay.comparison.tables import (
    FIGURES,
    counted,
    decimals_of,
    is_clear,
    short,
    title_of,
)

_LEAST_IN_SLATES = 0.1  # of the rows; fewer are coincidences, which cannot speak for the log
_PLAIN = RIVER, POPULARITY  # what a team could run with no freshrank
_TO_SETTLE = (
    "To settle it, shuffle some slates and run `freshrank evaluate --baseline`, or test live with "
    "an external arm"
)
_GLOSSES = {
    "slate AUC": "how often a slate's positive is put above its negative",
    "log-loss": "lower is better",
    "RMSE": "lower is better",
}


class Finding(NamedTuple):
    """A verdict, and the figures behind it."""

    verdict: str
    evidence: str


class _Duel(NamedTuple):
    winner: str | None  # none if the gap is not beyond noise
    is_known: bool  # whether there is an interval at all
    evidence: str


def conclusion(comparison: Comparison) -> list[Finding]:
    """The baseline first, then the best for each kind of feedback, then the worth of freshness."""
    found, clicks = [], comparison.click
    if comparison.baseline:
        found.append(_against_baseline(comparison, comparison.baseline))
    for label, results in comparison.by_label().items():
        rivals = results.groups["all"].contenders.keys() - {comparison.chosen, FROZEN, NIGHTLY}
        if results is not clicks or rivals != {BASELINE}:
            found += _best(comparison, title_of(label), results)
    if comparison.baseline or FROZEN in clicks.learning:
        found.append(_freshness(comparison.chosen, clicks))
    return list(_glossed(found))


def _glossed(findings: list[Finding]) -> Iterator[Finding]:
    """Say what each figure is where it first comes up."""
    glosses = dict(_GLOSSES)
    for verdict, evidence in findings:
        for name, gloss in list(glosses.items()):
            evidence, found = re.subn(f"(?i)({name}) is", rf"\1 ({gloss}) is", evidence, count=1)
            if found:
                del glosses[name]
        yield Finding(verdict, evidence)


def _deciding(results: Results, group: Group) -> list[str]:
    """Those figures that compare no rows of different times: the order first, if it can tell."""
    if results.numeric:
        return ["rmse"]
    has_slates = group.figure(next(iter(group.contenders)), "slate_auc").margin is not None
    has_slates &= group.rows_in_slates >= _LEAST_IN_SLATES * group.rows
    return ["slate_auc", "log_loss"] if has_slates else ["log_loss"]


def _name(contender: str) -> str:
    return "your baseline" if contender == BASELINE else short(contender)


def _duel(group: Group, figure: str, one: str, other: str, gap: Estimate | None) -> _Duel:
    """`gap` is their difference, either way round."""
    values = [group.figure(name, figure).value for name in (one, other)]
    if gap is None or gap.value is None or values[0] is None or values[1] is None:
        return _Duel(None, False, f"{FIGURES[figure]} is undefined")
    decimals = decimals_of(group, figure)
    said = (
        f"{FIGURES[figure]} is {values[0]:.{decimals}f} for {_name(one)} and "
        f"{values[1]:.{decimals}f} for {_name(other)}"
    )
    if gap.margin is None:
        return _Duel(None, False, f"{said}, with too little data to tell the gap from noise")
    said += f", and the gap of {abs(gap.value):.{decimals}f} ±{gap.margin:.{decimals}f} is"
    if not is_clear(gap, decimals):
        return _Duel(None, True, f"{said} within noise")
    winner = one if BETTER[figure] * (values[0] - values[1]) > 0 else other
    return _Duel(winner, True, f"{said} beyond noise")


def _versus(group: Group, figure: str, chosen: str, other: str) -> _Duel:
    return _duel(group, figure, chosen, other, group.difference(other, figure))


def _sentence(text: str) -> str:
    """Names keep their case."""
    is_name = not text.startswith(("your ", "slate ", "log-loss "))
    return f"{text if is_name else text[0].upper() + text[1:]}."


def _head_start(
    comparison: Comparison, results: Results, figure: str, one: str, other: str
) -> str | None:
    """How position bias helps `one` against `other`. Such a lead is no win."""
    if figure == "slate_auc":
        is_helped = other in results.favoured.get(one, ())
        return "its favourites were shown higher" if is_helped else None
    is_helped = comparison.has_positions and other in BLIND and one not in BLIND
    return "it was told each row's position" if is_helped else None


def _verdict_on_baseline(comparison: Comparison, figure: str, first: _Duel, later: _Duel) -> str:
    chosen, is_order = comparison.chosen, figure == "slate_auc"
    skill = "orders slates" if is_order else "predicts clicks"
    if figure == "auc" or not first.is_known:
        verdict = f"This log cannot show whether {_name(chosen)} ranks better than your baseline"
    elif not first.winner:
        verdict = f"Neither {_name(chosen)} nor your baseline {skill} clearly better"
    else:
        loser = chosen if first.winner == BASELINE else BASELINE
        if cause := _head_start(comparison, comparison.click, figure, first.winner, loser):
            verdict = f"{_name(first.winner)} leads {_name(loser)}, perhaps just because {cause}"
        else:
            verdict = f"{_name(first.winner)} {skill} better than {_name(loser)}"
    if figure != "auc" and later.winner and later.winner != first.winner:
        verdict += f", but {_name(later.winner)} is ahead in the second half"
    return verdict


def _against_baseline(comparison: Comparison, baseline: Baseline) -> Finding:
    if baseline.flaw:
        return Finding("Your baseline cannot be judged.", f"It is left out, as {baseline.flaw}.")
    chosen, groups = comparison.chosen, comparison.click.groups
    figure, said = _deciding(comparison.click, groups["all"])[0], []
    if figure == "log_loss" and not baseline.are_probabilities:
        figure = "auc"
    first, later = (_versus(groups[x], figure, chosen, BASELINE) for x in ("all", "second_half"))
    if figure != "slate_auc":
        said.append("Too little of the log is in slates, rows of one user and time, to judge order")
    said.append(first.evidence)
    if later.is_known:
        said.append(f"In the second half, after time to learn, {later.evidence}")
    if figure == "auc":
        said.append("AUC is weak evidence, as knowing who clicks and when raises it too")
    elif figure == "log_loss":
        if comparison.has_positions:
            said.append(f"{_name(chosen)} was told each row's position, which favours it")
    elif chosen in comparison.click.favoured[BASELINE]:
        said.append(
            "Your scores follow the logged order more closely, so position bias favours them"
        )
        said += [] if first.winner == chosen else [_TO_SETTLE]
    elif not comparison.has_positions:
        said.append("If your baseline set the order on the screen, position bias favours it")
    own = groups["all"].figure(BASELINE, "auc" if figure == "log_loss" else figure)
    if own.value is not None and own.margin is not None and own.value + own.margin < 0.5:
        said.append("Your scores rank worse than guessing: if lower means better, negate them")
    if baseline.missing:
        said.append(
            f"These figures are of the {counted(baseline.rows, 'row')} with a score, "
            f"leaving out {baseline.missing:,} with none"
        )
    verdict = _verdict_on_baseline(comparison, figure, first, later)
    return Finding(_sentence(verdict), " ".join(map(_sentence, said)))


def _best(comparison: Comparison, title: str, results: Results) -> Iterator[Finding]:
    chosen, group = comparison.chosen, results.groups["all"]
    for figure in _deciding(results, group):
        skill = "ordering slates" if figure == "slate_auc" else "predicting"
        if (lead := group.leads.get(figure)) is None:
            yield _alone(chosen, title, group, figure)
            continue
        duel = _duel(group, figure, lead.best, lead.second, lead.difference)
        cause = _head_start(comparison, results, figure, lead.best, lead.second)
        if duel.winner and cause:
            verdict = f"{_name(lead.best)} leads at {skill}, perhaps just because {cause}"
        elif duel.winner:
            verdict = f"{_name(duel.winner)} is best at {skill}"
        elif duel.is_known:
            verdict = (
                f"{_name(lead.best)} and {_name(lead.second)} lead at {skill}, too close to call"
            )
        else:
            verdict = f"too little data to say who is best at {skill}"
        said = [duel.evidence]
        if chosen not in (lead.best, lead.second):
            said.append(_versus(group, figure, chosen, lead.best).evidence)
        plain = {x: group.figure(x, figure).value for x in group.contenders if x in _PLAIN}
        for rival in set(in_order(plain, figure)[:1]) - {lead.best, lead.second}:
            said.append(_versus(group, figure, chosen, rival).evidence)
        yield Finding(f"{title}: {verdict}.", " ".join(map(_sentence, said)))


def _alone(chosen: str, title: str, group: Group, figure: str) -> Finding:
    own, name = group.figure(chosen, figure), _name(chosen)
    margin = "" if own.margin is None else f" ±{own.margin:.{decimals_of(group, figure)}f}"
    said = _sentence(f"{FIGURES[figure]} is {own.value:.{decimals_of(group, figure)}f}{margin}")
    if figure != "slate_auc" or own.value is None or own.margin is None:
        verdict = f"{title}: {name}'s predictions have no rival here."
        return Finding(verdict, f"{said} Add --compare to set that beside others'.")
    if not is_clear(Estimate(own.value - 0.5, own.margin), 4):
        verdict = "no better than"
    else:
        verdict = "better than" if own.value > 0.5 else "worse than"
    return Finding(f"{title}: {name} orders slates {verdict} guessing.", f"{said} A guess has 0.5.")


def _freshness(chosen: str, clicks: Results) -> Finding:
    if NIGHTLY in clicks.learning:
        copy, group = NIGHTLY, clicks.groups["after_first_day"]
        said = [f"On the {counted(group.rows, 'row')} after the first day"]
    else:
        verdict = "This log is too short to show what learning in seconds is worth."
        short_log = "Its rows all lie in its first 24 hours, before any nightly refresh."
        if FROZEN not in clicks.learning:
            return Finding(verdict, short_log)
        copy, group = FROZEN, clicks.groups["second_half"]
        said = [f"{short_log} In the second half, against a copy that has stopped learning"]
    duels = {figure: _versus(group, figure, chosen, copy) for figure in _deciding(clicks, group)}
    first, *others = (duel.evidence for duel in duels.values())
    evidence = " ".join(map(_sentence, [f"{said[0]}, {first}", *others]))
    if copy == FROZEN:
        return Finding(verdict, evidence)
    effects = [
        f"{'better' if duel.winner == chosen else 'worse'} "
        f"{'order in slates' if figure == 'slate_auc' else 'predictions'}"
        for figure, duel in duels.items()
        if duel.winner
    ]
    if not any(duel.is_known for duel in duels.values()):
        return Finding("This log is too small to show what learning in seconds is worth.", evidence)
    effect = " and ".join(effects) or "no clear gain"
    return Finding(f"Against a nightly refresh, learning in seconds gives {effect}.", evidence)
