"""The contenders `baseline` and `nightly`, and what is concluded from them. Logs are simulated."""

import html
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from freshrank.inputs.files import read_log
from freshrank.messages import DAY_MS
from freshrank.replay.comparison.conclusion import conclusion
from freshrank.replay.comparison.contenders import BASELINE, NIGHTLY, POPULARITY, RIVER
from freshrank.replay.comparison.contest import run_contest
from freshrank.replay.comparison.legend import contenders
from freshrank.replay.comparison.logged_scores import baseline_number
from freshrank.replay.comparison.report import render
from freshrank.replay.comparison.results import judge
from tests.driver import small_settings
from tests.simulated_log import START_MS, simulated_slates

LOG = simulated_slates(400, gap_ms=DAY_MS // 100)  # four days
DAY = (LOG["ts"].to_numpy() - START_MS) // DAY_MS
NOISE = np.random.default_rng(1).random(LOG.height)


def run(rows=LOG, baseline=None, only=(NIGHTLY,), **flags):
    rows.write_csv("log.csv")
    settings = small_settings(**{"model": "ftrl", "window": "10s"} | flags)
    log = read_log(Path("log.csv"), settings, (), [baseline_number(baseline)] if baseline else [])
    return run_contest(settings, log, {}, {}, only=only, baseline=baseline)[1]


def against(scores, rows=LOG, column="score"):
    return judge(run(rows.with_columns(**{column: scores}), column), seed=0)


def said(comparison):
    return [" ".join(finding) for finding in conclusion(comparison)]


def test_any_numbers_are_ranked_and_get_no_log_loss():
    comparison = against(pl.col("truth") * 1000 - 5)
    own = comparison.click.groups["all"].contenders[BASELINE]
    slates = [one for _, one in LOG.group_by("ts") if one["click"].n_unique() == 2]
    aucs = [roc_auc_score(one["click"], one["truth"]) for one in slates]
    assert own.slate_auc.value == pytest.approx(np.mean(aucs))
    assert own.slate_auc.margin == pytest.approx(1.96 * np.std(aucs) / len(aucs) ** 0.5, rel=0.35)
    assert own.auc.value == pytest.approx(roc_auc_score(LOG["click"], LOG["truth"]))
    assert own.log_loss.value is own.log_loss_difference.value is None
    assert BASELINE not in comparison.click.calibration


def test_scores_between_0_and_1_get_a_log_loss_only_if_they_fit_the_click_rate():
    honest, squashed = against(pl.col("chance")), against(0.6 + pl.col("chance") / 3)
    losses = [one.click.groups["all"].figure(BASELINE, "log_loss") for one in (honest, squashed)]
    assert losses[0].value == pytest.approx(log_loss(LOG["click"], LOG["chance"]))
    assert losses[1].value is None
    assert "do not fit the click rate" in contenders(squashed)[BASELINE]


def test_rows_without_a_score_are_learned_and_compared_for_nobody():
    has_one = NOISE < 0.6
    outcome = run(LOG.with_columns(score=pl.when(pl.Series(has_one)).then("truth")), "score")
    np.testing.assert_array_equal(outcome.predicted["ftrl"], run().predicted["ftrl"])
    comparison = judge(outcome, seed=0)
    group, own = comparison.click.groups["all"], outcome.predicted["ftrl"][has_one, 0]
    assert group.rows == has_one.sum()
    assert group.figure("ftrl", "auc").value == pytest.approx(
        roc_auc_score(LOG["click"].filter(has_one), own)
    )
    assert f"leaving out {(~has_one).sum()} with none" in said(comparison)[0]


@pytest.mark.parametrize("column", ["features.score", "context.score"])
def test_no_model_is_given_the_baseline(column):
    leaky = run(LOG.with_columns(**{column: "click"}), column, only=[RIVER])
    for name, predicted in run(only=[RIVER]).predicted.items():
        np.testing.assert_array_equal(leaky.predicted[name], predicted)


def test_no_contender_ranks_by_the_logged_order():
    def ranked(rows):
        outcome = run(rows, only=["wide-deep", RIVER, POPULARITY, "frozen", NIGHTLY])
        return {name: own[-5:, 0] for name, own in outcome.ranked.items()}

    turned = LOG[-5:].reverse().with_columns(position=pl.int_range(5))
    one, other = ranked(LOG), ranked(pl.concat([LOG[:-5], turned]))
    assert len(one) == 6
    for name, scores in one.items():
        np.testing.assert_allclose(other[name][::-1], scores, atol=1e-6)
        assert np.ptp(scores) > 0.01


@pytest.mark.parametrize("model", ["ftrl", "dfn"])
def test_nightly_is_the_live_model_of_each_days_start_with_live_histories(model, monkeypatch):
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 1000)
    honest = run(model=model)
    live, nightly = honest.ranked[model], honest.ranked[NIGHTLY]
    np.testing.assert_allclose(live, run(model=model, only=()).ranked[model], atol=1e-5)
    assert np.isnan(nightly[DAY == 0]).all() and not np.isnan(nightly[DAY > 0]).any()
    opening = (LOG["ts"].to_numpy() - START_MS == DAY * DAY_MS) & (DAY > 0)
    np.testing.assert_allclose(nightly[opening], live[opening], atol=1e-5)

    # One user's labels reach their own history at once, and the others on the next day.
    theirs = LOG["user"].to_numpy() == "u0"
    flipped = LOG.with_columns(pl.col("click") ^ pl.Series((theirs & (DAY == 2)).astype(int)))
    change = np.abs(run(flipped, model=model).ranked[NIGHTLY] - nightly)[:, 0]
    assert change[(DAY == 2) & ~theirs].max() < 1e-6
    assert change[(DAY == 2) & theirs].max() > 1e-4
    assert change[(DAY == 3) & ~theirs].max() > 1e-3


def test_freshness_is_worth_much_where_each_day_has_new_items():
    comparison = against("truth", LOG.with_columns(pl.col("item") + pl.Series(DAY).cast(str)))
    groups = comparison.click.groups
    assert NIGHTLY not in groups["all"].contenders
    assert groups["after_first_day"].rows == (DAY > 0).sum()
    assert groups["after_first_day"].figure(NIGHTLY, "slate_auc").value == pytest.approx(0.5, 0.1)
    assert "learning in seconds gives better order in slates" in said(comparison)[-1]


def test_a_log_of_under_a_day_says_nothing_of_a_nightly_refresh():
    comparison = against("truth", LOG.filter(DAY == 0))
    assert NIGHTLY not in contenders(comparison)
    assert "after_first_day" not in comparison.click.groups
    assert said(comparison)[-1].startswith("This log is too short")


@pytest.mark.parametrize(
    ("scores", "verdict", "remark"),
    [
        (NOISE, "ftrl orders slates better than your baseline.", "beyond noise"),
        (pl.col("truth"), "Your baseline orders slates better than ftrl.", "beyond noise"),
        (-pl.col("truth"), "ftrl orders slates better than your baseline.", "negate them"),
    ],
)
def test_the_conclusion_opens_with_the_winner(scores, verdict, remark):
    first = conclusion(against(scores))[0]
    assert first.verdict == verdict
    assert remark in first.evidence


@pytest.mark.parametrize("rows", [LOG, LOG.drop("position")])
def test_scores_that_know_only_the_logged_order_do_not_win(rows):
    order = pl.Series(NOISE - LOG["position"].to_numpy())
    found = judge(run(rows.with_columns(score=order), "score", only=[POPULARITY]), seed=0)
    assert found.click.groups["all"].leads["slate_auc"].best == BASELINE
    first, best, *_ = conclusion(found)
    assert first.verdict.startswith("Your baseline leads ftrl, perhaps just because its favourites")
    assert "freshrank evaluate" in first.evidence and "perhaps just because" in best.verdict
    assert not any(against("truth", rows).click.favoured.values())


def test_popularity_that_has_learned_only_the_logged_order_does_not_win():
    """All items are alike, and are always shown in the order of their names."""
    position = pl.col("item").rank("ordinal").over("ts").cast(int) - 1
    rows = LOG.with_columns(position=position, click=(0.5**position > pl.Series(NOISE)).cast(int))
    verdict = conclusion(judge(run(rows, only=[POPULARITY]), seed=0))[0].verdict
    assert verdict.startswith("Clicks: popularity leads at ordering slates, perhaps just because")


def test_a_model_that_leads_by_knowing_the_position_does_not_win():
    rows = LOG.with_columns(pl.col("ts") + pl.col("position"))
    verdict = conclusion(against(pl.col("chance").mean().over("item"), rows))[0].verdict
    assert verdict.startswith("ftrl leads your baseline, perhaps just because it was told")


@pytest.mark.parametrize(
    ("scores", "flaw"),
    [
        (pl.lit(0.5), "all the same"),
        (pl.col("click") + pl.Series(NOISE), "give the clicks away"),
        (pl.when(click=1).then("truth"), "only clicked rows"),
    ],
)
def test_a_column_that_no_ranker_wrote_is_no_contender(scores, flaw):
    comparison = against(scores)
    assert said(comparison)[0].startswith("Your baseline cannot be judged.")
    assert flaw in said(comparison)[0] and flaw in render(comparison, "log", {})
    assert comparison.click == judge(run(), seed=0).click


def test_missing_scores_do_not_change_what_freshness_is_worth():
    early = against(pl.when(pl.Series(DAY == 0)).then("truth"))
    assert conclusion(early)[-1].verdict.startswith("Against a nightly refresh")
    assert early.click.groups["after_first_day"] == judge(run(), 0).click.groups["after_first_day"]
    assert "nightly" in render(early, "log", {})


def test_a_gap_within_noise_is_no_win():
    own = run().ranked["ftrl"][:, 0] + NOISE / 1000
    assert said(against(own))[0].startswith("Neither ftrl nor your baseline orders slates clearly")


def test_without_slates_log_loss_decides_and_auc_never_does():
    is_apart = pl.int_range(pl.len()) >= 150  # and a few slates do not speak for the rest
    rows = LOG.with_columns(pl.col("ts") + pl.col("position") * is_apart)
    assert said(against("chance", rows))[0].startswith("Your baseline predicts clicks better")
    first = said(against(NOISE * 10, rows))[0]
    assert first.startswith("This log cannot show") and "AUC is weak evidence" in first


def test_the_baselines_column_stays_text_in_the_page():
    column = "<b>{{ 7 * 7 }}{chosen}&"
    page = render(against("truth", column=column), "log", {})
    assert "<b>" not in page
    assert column in html.unescape(page)
