"""What `freshrank replay` prints for a reader."""

import textwrap

from rich.table import Table

from freshrank.cli.output import counts, figure, out, printable, with_attributes
from freshrank.embedded.figures import Figures
from freshrank.kernels.quality import Quality
from freshrank.replay.comparison.conclusion import conclusion
from freshrank.replay.comparison.legend import contenders, notes
from freshrank.replay.comparison.results import Comparison
from freshrank.replay.comparison.tables import tables

_OF_CHANCES = {
    "slate_auc": "slate AUC",
    "ndcg": "NDCG",
    "auc": "AUC",
    "log_loss": "log-loss",
    "rate": "rate",
    "mean_p": "mean p",
    "calibration_error": "calibration error",
}
_OF_MEANS = {
    "mean": "mean",
    "mean_predicted": "mean predicted",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
_COLUMN_WIDTHS = (10, 14, 16, 14, 16)  # with the gaps between them, under 80
_WIDTH = 80


def print_figures(model: str, result: Figures) -> None:
    out.print(f"{printable(model)} on {result.rows:,} rows, each predicted before it was learned")
    kinds = {"click": result.click, "dislike": result.dislike, **result.feedback}
    for figures, form in ((_OF_CHANCES, ".4f"), (_OF_MEANS, ".6g")):
        table = Table(box=None)
        for heading in ("", *figures.values()):
            table.add_column(heading, justify="right", overflow="fold")
        for name, own in kinds.items():
            if isinstance(own, Quality) == (figures is _OF_CHANCES):
                table.add_row(name, *(figure(getattr(own, x), form) for x in figures))
        if table.row_count:
            out.print(table)
    slates = {name: own.slates for name, own in kinds.items() if isinstance(own, Quality)}
    out.print(f"Slates with both labels: {counts(slates)}")
    out.print("AUC spans users and times, so knowing who clicks, and when, raises it too.")
    shares = result.items_with_attributes, result.users_with_attributes
    out.print(f"Attributes: {with_attributes(*shares)}")
    if any(result.skipped.values()):
        out.print(f"Skipped: {counts(result.skipped)}")


def print_conclusion(comparison: Comparison) -> None:
    for finding in conclusion(comparison):
        _print_entry(*finding)
    out.print()


def print_comparison(comparison: Comparison) -> None:
    for label, results in comparison.by_label().items():
        for table in tables(label, results, comparison.has_positions):
            out.print(f"\n{table.title}", style="bold", soft_wrap=True)
            out.print(_wrapped(table.size))
            lines = [table.headings, *table.rows]
            longest = [max(map(len, column)) for column in zip(*lines, strict=True)]
            widths = list(map(max, longest, _COLUMN_WIDTHS))
            for cells in lines:
                out.print("  ".join(map(str.ljust, cells, widths)).rstrip(), soft_wrap=True)
    out.print()
    for name, description in contenders(comparison).items():
        _print_entry(name, description)
    out.print("\n" + "\n".join(map(_wrapped, notes(comparison))))


def _print_entry(heading: str, text: str) -> None:
    out.print(_wrapped(heading), style="bold")
    out.print(_wrapped(text, "  "))


def _wrapped(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(printable(text), _WIDTH - len(indent), break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)
