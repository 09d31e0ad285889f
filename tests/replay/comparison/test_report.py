"""The figures and the page, from made-up predictions."""

import html
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from freshrank.replay.comparison.charts import FRAME, Axis, calibration_chart, learning_chart
from freshrank.replay.comparison.contest import Outcome
from freshrank.replay.comparison.report import render
from freshrank.replay.comparison.results import judge
from freshrank.replay.comparison.tables import tables
from freshrank.schema.features import NO_POSITION

MARKUP = '</title><b id="x">{{ 7 * 7 }}</b> &amp; é'

# The report has no script, so a page around it does the measuring.
PROBE = """<!doctype html><meta charset="utf-8"><pre></pre><script>
function probe(page) {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const inside = (a, b) =>
    a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const style = mark => page.defaultView.getComputedStyle(mark);
  const stroke = mark => style(mark).stroke;
  all("details").forEach(one => one.open = true);
  const found = {
    heading: page.querySelector("h1").textContent,
    facts: all(".facts dt, .facts dd").map(one => one.textContent),
    foreign: all("b, script, link, [src], [href]").length,
    fetched: page.defaultView.performance.getEntriesByType("resource").length,
    scrollsSideways: all("html, .tables div").some(one => one.scrollWidth > one.clientWidth),
    shadedRows: all("tr").filter(r => style(r).backgroundColor != "rgba(0, 0, 0, 0)").length,
    tables: all("table").map(t => all("tr", t).map(r => [...r.cells].map(c => c.textContent))),
    charts: all("figure").map(figure => {
      const box = figure.querySelector(".chart").getBoundingClientRect();
      const fits = mark => inside(mark.getBoundingClientRect(), box);
      return {
        clipped: all("text, .curve", figure).filter(m => !fits(m)).map(m => m.textContent),
        shortest: Math.min(...all("polyline", figure).map(line => line.getTotalLength())),
        lines: Object.fromEntries(all(".curve", figure).map(g =>
          [g.querySelector("title").textContent, stroke(g.querySelector("polyline"))])),
        legend: Object.fromEntries(all("li", figure).map(li =>
          [li.textContent.trim(), stroke(li.querySelector("path"))])),
      };
    }),
  };
  document.querySelector("pre").textContent = JSON.stringify(found);
}
</script><iframe width="WIDTH" onload="probe(this.contentDocument)" srcdoc="REPORT"></iframe>"""


@pytest.fixture(scope="module")
def comparison():
    random, rows = np.random.default_rng(0), 4000
    truth = random.uniform(0.05, 0.95, (rows, 2))
    click, dislike = (random.random((rows, 2)) < truth).T
    second_half = np.arange(rows) >= rows // 2
    predicted = {
        "dfn": truth,
        "ftrl": 0.2 * truth + 0.8 * random.random((rows, 2)),
        "frozen": np.where(second_half[:, None], 0.5, truth),
        "twin": truth * (1 + 1e-9),
    }
    outcome = Outcome(
        predicted,
        predicted,
        {"click": click, "dislike": dislike},
        rows=np.arange(rows),
        user=random.integers(100, size=rows // 4).repeat(4),
        slate=np.arange(rows) // 4,
        user_class=random.integers(2, size=rows),
        frequent_item=random.random(rows) < 0.3,
        second_half=second_half,
        position=np.full(rows, NO_POSITION),
    )
    return judge(outcome, seed=0)


def test_a_difference_is_paired_and_is_the_contenders_figure_minus_the_chosen_ones(comparison):
    chosen, worse, frozen, twin = comparison.click.groups["second_half"].contenders.values()
    assert chosen.auc_difference is None
    assert frozen.log_loss.value == pytest.approx(np.log(2))
    assert worse.auc_difference.value == pytest.approx(worse.auc.value - chosen.auc.value)
    assert twin.log_loss_difference.margin < 1e-6 < twin.log_loss.margin


def test_rows_are_sorted_only_a_clear_difference_is_starred_and_no_rows_give_dashes(comparison):
    by_title = {table.title: table.rows for table in tables("click", comparison.click)}
    starred = [
        (row[0], "".join(row).count("*")) for row in by_title["Clicks, all rows, by log-loss"]
    ]
    assert sorted(starred[:2]) == [("dfn", 0), ("twin", 0)]
    assert starred[2:] == [("frozen", 2), ("ftrl", 2)]
    later = by_title["Clicks, second half, by slate AUC"]
    assert [row[0] for row in later] == ["dfn", "twin", "ftrl", "frozen"]
    assert by_title["Clicks, users of unknown variance, by AUC"][1] == ["ftrl", "-", "-", "-", "-"]


def test_the_learning_curve_covers_each_row_once_and_breaks_at_the_middle(comparison):
    live, frozen = (comparison.click.learning[name] for name in ("dfn", "frozen"))
    assert [(part.start, part.stop) for part in live] == [(n, n + 200) for n in range(0, 4000, 200)]
    assert frozen[:10] == live[:10]
    assert [(part.auc, part.slate_auc) for part in frozen[10:]] == [(0.5, 0.5)] * 10
    assert all(0.999 < part.relative_log_loss < 1.03 for part in frozen[10:])


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([0.53, 0.71], ["0.50", "0.55", "0.60", "0.65", "0.70", "0.75"]),
        ([0, 4100], ["0", "1,000", "2,000", "3,000", "4,000", "5,000"]),
        ([0.5], ["0.5000", "0.5002"]),
    ],
)
def test_an_axis_covers_its_values_with_round_ticks(values, ticks):
    assert [text for _, text in Axis.covering("", values, (0, 100)).ticks] == ticks


def test_a_long_log_is_counted_in_millions_so_that_its_ticks_fit():
    chart = learning_chart("AUC", {"model": [(10**7, 0.5)]}, 10**7, frozen_at=5 * 10**6)
    assert [text for _, text in chart.x.ticks] == ["0", "2", "4", "6", "8", "10"]
    assert chart.lines["model"][0][0] == FRAME.right
    assert chart.guide.start[0] == (FRAME.left + FRAME.right) / 2


def test_a_point_is_placed_with_the_prediction_across_and_the_rate_upwards():
    chart = calibration_chart({"model": [(0, 1), (1, 0)]})
    assert chart.lines["model"] == [(FRAME.left, FRAME.top), (FRAME.right, FRAME.bottom)]


def test_markup_in_names_is_escaped(comparison):
    page = render(comparison, MARKUP, {"Context": MARKUP})
    assert "<b " not in page
    assert html.unescape(page).count(MARKUP) == 3


@pytest.mark.parametrize("width", [360, 1400])
def test_a_browser_draws_every_curve_and_table_and_shows_names_as_text(comparison, chromium, width):
    page = render(comparison, MARKUP, {"Context": MARKUP + "long" * 100})
    probe = Path("probe.html").absolute()
    probe.write_text(
        PROBE.replace("WIDTH", str(width)).replace("REPORT", html.escape(page)), "utf-8"
    )
    command = [*chromium, "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))

    assert found["heading"] == f"freshrank replay of {MARKUP}"
    assert found["facts"] == ["Context", MARKUP + "long" * 100]
    assert (found["foreign"], found["fetched"], found["scrollsSideways"]) == (0, 0, False)
    assert not found["shadedRows"]
    assert found["tables"] == [
        [table.headings, *table.rows]
        for label, results in comparison.by_label().items()
        for table in tables(label, results)
    ]
    assert len(found["charts"]) == 6
    for chart in found["charts"]:
        assert chart["lines"] == chart["legend"]
        assert len(set(chart["lines"].values())) == 4
        assert chart["shortest"] > 100
        assert not chart["clipped"]
