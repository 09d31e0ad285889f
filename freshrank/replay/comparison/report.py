"""`--report`: one HTML page, with no script and no outside asset."""

from collections.abc import Mapping
from itertools import cycle
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from freshrank.replay.comparison.charts import FRAME, Chart, calibration_chart, learning_chart
from freshrank.replay.comparison.conclusion import conclusion
from freshrank.replay.comparison.contenders import FROZEN
from freshrank.replay.comparison.legend import contenders, notes
from freshrank.replay.comparison.results import Comparison, Results
from freshrank.replay.comparison.tables import short, tables, title_of


class _Pen(NamedTuple):
    colour: str
    dashes: str


# Okabe and Ito's colour-blind-safe palette. The dashes tell the lines apart in grey, too.
_PENS = (
    _Pen("#0072b2", "none"),
    _Pen("#e69f00", "9 3"),
    _Pen("#009e73", "4 3"),
    _Pen("#cc79a7", "10 3 2 3"),
    _Pen("#000000", "1.5 3"),
    _Pen("#d55e00", "6 6"),
    _Pen("#56b4e9", "8 3 2 3 2 3"),
    _Pen("#666666", "14 3"),
    _Pen("#332288", "3 6"),
)
_LOSS = {"relative_log_loss": "log-loss ÷ a constant's"}
_OF_MEANS = {"rmse": "RMSE", "r2": "R²"}


def render(comparison: Comparison, log_name: str, facts: Mapping[str, str]) -> str:
    """`facts` say how the replay was run. Like the name, they may hold any text."""
    templates = Environment(
        loader=PackageLoader("freshrank.replay.comparison", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.jinja").render(
        log_name=log_name,
        facts=facts,
        findings=conclusion(comparison),
        contenders=contenders(comparison),
        notes=notes(comparison),
        short=short,
        frame=FRAME,
        pens=dict(zip(comparison.click.learning, cycle(_PENS))),
        sections=[
            (title_of(label), _charts(results), tables(label, results, comparison.has_positions))
            for label, results in comparison.by_label().items()
        ],
    )


def _charts(results: Results) -> list[Chart]:
    rows = results.groups["all"].rows
    frozen_at = rows - results.groups["second_half"].rows if FROZEN in results.learning else None
    order = {"slate_auc": "slate AUC"} if results.groups["all"].slates else {"auc": "AUC"}
    charts = []
    for figure, title in (_OF_MEANS if results.numeric else order | _LOSS).items():
        curves = {
            name: [
                ((stretch.start + stretch.stop) / 2, value)
                for stretch in curve
                if (value := getattr(stretch, figure)) is not None
            ]
            for name, curve in results.learning.items()
            if figure in order or name in results.calibration
        }
        charts.append(learning_chart(title, curves, rows, frozen_at))
    calibration = {
        name: [(part.mean_p, part.rate) for part in curve]
        for name, curve in results.calibration.items()
    }
    return [*charts, calibration_chart(calibration, is_numeric=results.numeric)]
