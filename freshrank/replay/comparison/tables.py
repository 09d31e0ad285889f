"""A comparison as words and cells, which the terminal and the page lay out in their own ways."""

import math
from typing import NamedTuple

from freshrank.replay.comparison.bootstrap import Estimate
from freshrank.replay.comparison.contenders import FROZEN
from freshrank.replay.comparison.contest import MIN_DISLIKES
from freshrank.replay.comparison.results import Comparison, Group, Results

_TITLES = {
    "all": "all rows",
    "second_half": "second half",
    "uniform_users": "uniform users",
    "non_uniform_users": "non-uniform users",
    "unknown_users": "users of unknown variance",
    "high_frequency_items": "high-frequency items",
    "low_frequency_items": "low-frequency items",
}


class Table(NamedTuple):
    """The text of one group's table."""

    title: str
    size: str
    headings: list[str]
    rows: list[list[str]]  # each begins with its contender's name


def title_of(label: str) -> str:
    """A declared kind keeps its name, whose plural nobody knows."""
    return {"click": "Clicks", "dislike": "Dislikes"}.get(label, label)


def tables(label: str, results: Results) -> list[Table]:
    return [_table(label, name, group, results.numeric) for name, group in results.groups.items()]


def notes(comparison: Comparison) -> list[str]:
    """How to read the tables."""
    chosen = _short(comparison.chosen)
    said = [
        "Higher AUC and lower log-loss are better. ± is a 95% interval, from "
        f"{comparison.resamples} resamples of the users; a dash means too little data to tell."
    ]
    if FROZEN in comparison.click.learning:
        said += [
            f"'vs {chosen}' is the contender's figure minus that of {chosen}, on the same rows "
            "and resamples; a star marks a difference whose interval leaves out zero.",
            f"'{FROZEN}' is {chosen} with its learning stopped at the middle row, while user "
            "histories go on. Judge it on the second half: on the first, the two are the same.",
        ]
    if any(results.numeric for results in comparison.feedback.values()):
        said.append(
            "For a number, lower RMSE is better, and the mean predicted should match the mean."
        )
    if not comparison.dislike:
        said.append(f"Dislikes are left out: the log has fewer than {MIN_DISLIKES}.")
    return said


def _table(label: str, name: str, group: Group, is_numeric: bool) -> Table:
    versus = f"vs {_short(next(iter(group.contenders)))}"
    first, second = ("mean predicted", "RMSE") if is_numeric else ("AUC", "log-loss")
    # Four digits of the mean, whatever its unit.
    decimals = max(3 - math.floor(math.log10(group.mean)), 0) if is_numeric and group.mean else 4
    lines = [["", first, versus, second, versus]]
    for contender, standing in group.contenders.items():
        figures = list(vars(standing).values())
        cells = [_short(contender)]
        for figure, difference in zip(figures[:2], figures[2:], strict=True):
            cells += _figure(figure, decimals), _difference(difference, decimals)
        lines.append(cells)
    if len(group.contenders) == 1:
        lines = [[contender, one, other] for contender, one, _, other, _ in lines]
    sizes = [_count(group.rows, "row"), _count(group.users, "user")]
    if not is_numeric:
        is_declared = title_of(label) == label
        sizes.append(
            f"{group.positives:,} with {label}" if is_declared else _count(group.positives, label)
        )
    elif group.mean is not None:
        sizes.append(f"mean {group.mean:.{decimals}f}")
    return Table(f"{title_of(label)}, {_TITLES[name]}", ", ".join(sizes), lines[0], lines[1:])


def _short(contender: str) -> str:
    """A ranker of the user's own goes by its class."""
    return contender.rpartition(":")[2]


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _figure(estimate: Estimate, decimals: int, sign: str = "") -> str:
    if estimate.value is None:
        return "-"
    margin = "-" if estimate.margin is None else f"{estimate.margin:.{decimals}f}"
    return f"{estimate.value:{sign}z.{decimals}f} ±{margin}"


def _difference(estimate: Estimate | None, decimals: int) -> str:
    if estimate is None:
        return ""
    value, margin = estimate.value, estimate.margin
    if value is None or margin is None:
        return _figure(estimate, decimals, "+")
    # Judged as printed, so that rounding noise between two equal models earns no star.
    is_clear = round(abs(value), decimals) > round(margin, decimals)
    return _figure(estimate, decimals, "+") + "*" * is_clear
