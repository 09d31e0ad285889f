"""Whole evaluations of simulated logs."""

import numpy as np
import polars as pl
import pytest
from pytest import approx

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.replay.evaluation import words
from freshrank.replay.evaluation.run import Question, evaluate, read_for
from freshrank.schema.keys import keys_of
from tests import logged_worlds
from tests.logged_worlds import LOGGERS, SETTINGS, SIZE, World, evaluated, trial
from tests.simulated_log import START_MS, as_event_log


def made(logger, slates=1200, **options):
    return getattr(logged_worlds, logger)(World(0, slates), **options)


def design(log, **asked):
    return read_for(Question(**asked), load_settings(), log)[1]


def test_the_intervals_hold_the_truth():
    """A short form of benchmarks/off_policy.py."""
    runs = [trial(logger, seed) for logger in LOGGERS if logger != "served" for seed in range(2)]
    assert [len(run) for run in runs] == [6] * 8
    covered, of_difference, error, margin = np.array([x for run in runs for x in run.values()]).T
    assert min(covered.mean(), of_difference.mean()) >= 0.85
    assert (np.abs(error) < 2 * margin).all() and margin.mean() < 0.08


@pytest.mark.parametrize("logger", ["shuffled", "explored"])
def test_no_choice_depends_on_the_future_or_on_the_logged_order(logger):
    """From one slate on, the positions are reversed and the clicks are others."""
    log, start = made(logger), 800 * SIZE
    is_late, position = pl.int_range(pl.len()) >= start, pl.col("position")
    other = log.with_columns(
        position=pl.when(is_late).then(SIZE - 1 - position).otherwise(position),
        click=pl.when(is_late).then(1 - pl.col("click")).otherwise("click"),
    ).sort("ts", "position")
    one, two = (evaluated(x, {"model": "wide-deep"}, top=2)[1].choices for x in (log, other))
    for name in ("wide-deep", "popularity"):
        assert (one[name].item[: start + 2] == two[name].item[: start + 2]).all()
        assert one[name].expected[: start + 2] == approx(two[name].expected[: start + 2], abs=1e-5)
        assert (one[name].item != two[name].item).any()


def test_every_kind_and_the_baseline_are_estimated():
    log = made("shuffled").with_columns(
        watch_ms=1000 * pl.col("click"),
        like=(pl.int_range(pl.len()) < 3).cast(int),
        score=pl.when(pl.col("ts") >= START_MS + 100_000).then(pl.col("old_score")),
    )
    kinds = {"feedback": {"like": {}, "watch_ms": {"value": True}}}
    found, *_ = evaluated(log.drop("propensity"), kinds, is_shuffled=True, baseline="score")
    assert list(found.contenders) == ["ftrl", "popularity", "baseline"]
    assert list(found.logged) == ["click", "like", "watch_ms"] and found.top == 3
    assert found.logged["click"].value == approx(log.filter(pl.col("position") < 3)["click"].mean())
    for result in found.contenders.values():
        assert list(result.rates) == ["click", "watch_ms"]
        assert result.rates["watch_ms"]["ips"].value == approx(
            1000 * result.rates["click"]["ips"].value
        )
    assert "No estimate for like" in next(words.remarks(found))

    # The baseline is judged where it has scores, and IPS there is 6 times its rate of hits.
    place = pl.col("score").rank("ordinal", descending=True).over("ts") - 1
    top = log.drop_nulls().with_columns(place=place).filter(pl.col("position") < 3)
    hits = top.filter(pl.col("place") == pl.col("position"))
    baseline = found.contenders["baseline"]
    assert baseline.rates["click"]["ips"].value == approx(6 * hits["click"].sum() / top.height)
    assert baseline.effective_sample_size == approx(hits.height)
    assert found.notes[0].startswith("baseline is judged on 1,100 of the slates")


def test_the_objective_orders_the_lists():
    best, worst = (
        evaluated(made("shuffled"), {"objective": {"click": sign, "dislike": 0.001}})[0]
        .contenders["ftrl"]
        .rates["click"]["doubly_robust"]
        for sign in (1, -1)
    )
    assert best.difference.low > 0 > worst.difference.high


def with_chance(log, chance):
    return log.with_columns(propensity=chance)


@pytest.mark.parametrize(
    ("change", "asked", "message"),
    [
        (lambda x: x.drop("propensity"), {}, r"(?s)no 'propensity' column.*add --shuffled"),
        (lambda x: with_chance(x, 0.0), {}, "above 0 and at most 1"),
        (lambda x: with_chance(x, 6.25), {}, "'6.25'.*above 0 and at most 1"),
        (lambda x: with_chance(x, 1.0), {}, "never chose by chance"),
        (lambda x: x, {"is_shuffled": True}, "not shuffled uniformly"),
        (lambda x: with_chance(x, 1 / SIZE), {}, "not shuffled uniformly"),
        (lambda x: x.drop("position"), {"is_shuffled": True}, "no slates to reorder"),
        (lambda x: x.with_columns(position=0), {}, "two items at one position"),
        (lambda x: x, {"is_shuffled": True, "among": "catalogue"}, "leave out --among"),
        (lambda x: x.with_columns(pl.col("user") % 20), {}, "only 20 users"),
        (lambda x: made("explored", 200), {}, "explored entries got only"),
        (lambda x: made("explored"), {"among": "slate"}, "never reordered"),
        (lambda x: made("explored").drop("position"), {}, "send each page as one impression"),
    ],
)
def test_a_log_that_can_answer_nothing_is_refused(change, asked, message):
    with pytest.raises(FreshrankError, match=message):
        evaluated(change(made("reordered")), **asked)


def test_a_contender_gets_no_number_that_the_log_cannot_support():
    def refusal(log, **asked):
        found = evaluated(log, **asked)[0]
        assert not any(result.rates for result in found.contenders.values())
        assert words.conclusion(found).startswith("This log cannot tell what ftrl")
        return found.contenders["ftrl"].refusal

    assert "effective sample is" in refusal(made("shuffled", 100))
    halved = with_chance(made("drawn", 3000), pl.col("propensity") / 2)
    assert "the propensities are too small" in refusal(halved)
    # Each user's own six items are shuffled, and the other ten never have a chance.
    assert "outside the log's support" in refusal(made("reordered", share=1), among="catalogue")


def test_a_baseline_cannot_choose_what_was_not_shown():
    found = evaluated(made("explored"), baseline="old_score")[0]
    assert "no score for the items that were not shown" in found.contenders["baseline"].refusal
    assert found.contenders["popularity"].rates


def test_a_baseline_that_set_the_order_shows_that_the_slates_were_not_shuffled():
    """Each user has their own order, so no item stands high and no learner's weights are off."""
    log = made("shuffled").with_columns(score=-pl.col("position"))
    found = evaluated(log, baseline="score")[0]
    assert not any(result.rates for result in found.contenders.values())
    assert "the logged order follows your baseline" in words.conclusion(found)


def test_a_baseline_that_knows_the_clicks_gets_no_estimate_and_the_top_is_at_most_a_slate():
    found = evaluated(made("shuffled").with_columns(score="click"), baseline="score", top=50)[0]
    assert "give the clicks away" in found.contenders["baseline"].refusal
    assert words.conclusion(found).startswith(f"In the top {SIZE} places, ftrl would")


def test_a_pool_is_conditioned_away_and_slates_without_chances_are_left_out():
    is_early = pl.col("ts") < START_MS + 50_000
    found = design(with_chance(made("shuffled"), pl.when(~is_early).then("propensity")))
    assert found.kind == "shuffled" and found.chance == approx(1 / SIZE)
    assert found.notes == ["50 slates are left out, as they lack a propensity."]


def test_a_resent_impression_counts_once_and_positions_may_begin_at_1():
    events = as_event_log(made("shuffled", 50).with_columns(pl.col("position") + 1, dislike=0))
    slates = design(pl.concat([events, events.head(9)])).slates
    assert slates.place.tolist() == list(range(SIZE)) * 50


def test_the_chances_of_freshranks_entries_by_hand():
    """Of four lists of two, all have a first own entry, and three have a second."""
    log = pl.DataFrame({"user": list("aabbccdd"), "item": list("xyxyxyzx"), "position": [0, 1] * 4})
    chances = pl.Series([None] * 6 + [0.01, None])
    found = design(log.with_columns(ts=START_MS, click=0, propensity=chances))
    assert found.chance == approx([1, 0.75] * 3 + [2 * 0.01, 1])


@pytest.mark.parametrize(
    ("logger", "others"),
    [("shuffled", {"river-ftrl", "frozen"}), ("explored", set())],
)
def test_compare_adds_whoever_can_make_such_lists(logger, others):
    found = evaluated(made(logger, 700, **({} if others else {"share": 0.6})), compare=True)[0]
    answered = {name for name, result in found.contenders.items() if result.rates}
    assert answered == {"ftrl", "wide-deep", "dfn", "popularity", *others}
    assert all(found.contenders[name].model_lead for name in answered - {"ftrl"})


def test_a_removed_item_is_not_chosen_and_a_far_position_takes_no_room():
    log = made("drawn", 3000)
    log = log.with_columns(position=(pl.int_range(pl.len()) == 9).cast(int) * 1_000_000)
    question, settings = Question(), load_settings(**SETTINGS)
    gone = pl.DataFrame({"item": ["i15"], "removed": [True]})
    chosen = [
        evaluate(question, settings, *read_for(question, settings, log, items))[1]
        .choices["ftrl"]
        .item
        for items in (None, gone)
    ]
    assert [keys_of(["i15"])[0] in own for own in chosen] == [True, False]
