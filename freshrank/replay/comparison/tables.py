"""A comparison as cells, which the terminal and the page lay out in their own ways."""

import math
from typing import NamedTuple

from freshrank.replay.comparison.bootstrap import Estimate
from freshrank.replay.comparison.contenders import BLIND
from freshrank.replay.comparison.results import Group, Results, in_order

FIGURES = {
    "slate_auc": "slate AUC",
    "ndcg": "NDCG",
    "auc": "AUC",
    "log_loss": "log-loss",
    "mean_predicted": "mean predicted",
    "rmse": "RMSE",
}
_OF_TIMES = {
    "all": "all rows",
    "after_first_day": "after the first day",
    "second_half": "second half",
}
_OF_CLASSES = {
    "uniform_users": "uniform users",
    "non_uniform_users": "non-uniform users",
    "unknown_users": "users of unknown variance",
    "high_frequency_items": "high-frequency items",
    "low_frequency_items": "low-frequency items",
}


class Table(NamedTuple):
    """The text of one table, with the best contender first."""

    title: str
    size: str
    headings: list[str]
    rows: list[list[str]]  # each begins with its contender's name
    is_of_a_class: bool


def title_of(label: str) -> str:
    """A declared kind keeps its name, whose plural nobody knows."""
    return {"click": "Clicks", "dislike": "Dislikes"}.get(label, label)


def short(contender: str) -> str:
    """A ranker of the user's own goes by its class."""
    return contender.rpartition(":")[2]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def decimals_of(group: Group, figure: str) -> int:
    """For a number, four digits of the mean, whatever its unit."""
    is_in_units = figure in ("mean_predicted", "rmse")
    return max(3 - math.floor(math.log10(group.mean)), 0) if is_in_units and group.mean else 4


def is_clear(difference: Estimate, decimals: int) -> bool:
    """Judged as printed, so that rounding noise between two equal models does not count."""
    if difference.value is None or difference.margin is None:
        return False
    return round(abs(difference.value), decimals) > round(difference.margin, decimals)


def tables(label: str, results: Results, has_positions: bool = False) -> list[Table]:
    """For each group, how any slates were ordered, and how its rows were predicted."""
    found = []
    for name, group in results.groups.items():
        title = f"{title_of(label)}, {(_OF_TIMES | _OF_CLASSES)[name]}"
        sizes = f"{counted(group.rows, 'row')}, {counted(group.users, 'user')}"
        if results.numeric:
            mean = f", mean {group.mean:.{decimals_of(group, 'rmse')}f}" if group.rows else ""
            kinds = [("rmse", ("mean_predicted", "rmse"), sizes + mean)]
        else:
            is_declared, hits = title_of(label) == label, group.positives
            sizes += f", {hits:,} with {label}" if is_declared else f", {counted(hits, label)}"
            has_losses = all(
                group.figure(x, "log_loss").value is not None for x in group.contenders
            )
            kinds = [("log_loss" if has_losses else "auc", ("auc", "log_loss"), sizes)]
        if has_positions and (blind := [x for x in BLIND if x in group.contenders]):
            by, figures, sizes = kinds[0]
            kinds = [(by, figures, f"{sizes}; all but {' and '.join(blind)} know the position")]
        if group.slates:
            sizes = f"{counted(group.slates, 'slate')} with both labels"
            kinds.insert(0, ("slate_auc", ("slate_auc", "ndcg"), sizes))
        for by, figures, size in kinds:
            headings, *rows = _lines(group, figures, by)
            found.append(
                Table(f"{title}, by {FIGURES[by]}", size, headings, rows, name in _OF_CLASSES)
            )
    return found


def _lines(group: Group, figures: tuple[str, str], by: str) -> list[list[str]]:
    versus = f"vs {short(next(iter(group.contenders)))}"
    ranking = in_order({name: group.figure(name, by).value for name in group.contenders}, by)
    lines = [["", FIGURES[figures[0]], versus, FIGURES[figures[1]], versus]]
    for name in dict.fromkeys([*ranking, *group.contenders]):
        cells = [short(name)]
        for figure in figures:
            decimals, difference = decimals_of(group, figure), group.difference(name, figure)
            cells += _figure(group.figure(name, figure), decimals), _versus(difference, decimals)
        lines.append(cells)
    if len(group.contenders) == 1:
        lines = [[contender, one, other] for contender, one, _, other, _ in lines]
    return lines


def _figure(estimate: Estimate, decimals: int, sign: str = "") -> str:
    if estimate.value is None:
        return "-"
    margin = "-" if estimate.margin is None else f"{estimate.margin:.{decimals}f}"
    return f"{estimate.value:{sign}z.{decimals}f} ±{margin}"


def _versus(difference: Estimate | None, decimals: int) -> str:
    if difference is None:
        return ""
    return _figure(difference, decimals, "+") + "*" * is_clear(difference, decimals)
