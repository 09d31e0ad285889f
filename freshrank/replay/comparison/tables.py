"""A comparison as words and cells, which the terminal and the page lay out in their own ways."""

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
    title: str
    size: str
    headings: list[str]
    rows: list[list[str]]  # each begins with its contender's name


def tables(label: str, results: Results) -> list[Table]:
    return [_table(label, name, group) for name, group in results.groups.items()]


def notes(comparison: Comparison) -> list[str]:
    """How to read the tables."""
    chosen = comparison.chosen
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
    if not comparison.dislike:
        said.append(f"Dislikes are left out: the log has fewer than {MIN_DISLIKES}.")
    return said


def _table(label: str, name: str, group: Group) -> Table:
    versus = f"vs {next(iter(group.contenders))}"
    lines = [["", "AUC", versus, "log-loss", versus]]
    for contender, standing in group.contenders.items():
        auc = _figure(standing.auc), _difference(standing.auc_difference)
        loss = _figure(standing.log_loss), _difference(standing.log_loss_difference)
        lines.append([contender, *auc, *loss])
    if len(group.contenders) == 1:
        lines = [[contender, auc, loss] for contender, auc, _, loss, _ in lines]
    counts = {"row": group.rows, "user": group.users, label: group.positives}
    size = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    return Table(f"{label.capitalize()}s, {_TITLES[name]}", size, lines[0], lines[1:])


def _figure(estimate: Estimate, sign: str = "") -> str:
    if estimate.value is None:
        return "-"
    margin = "-" if estimate.margin is None else f"{estimate.margin:.4f}"
    return f"{estimate.value:{sign}z.4f} ±{margin}"


def _difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    value, margin = estimate.value, estimate.margin
    # Judged as printed, so that rounding noise between two equal models earns no star.
    clear = value is not None and margin is not None and round(abs(value), 4) > round(margin, 4)
    return _figure(estimate, "+") + "*" * clear
