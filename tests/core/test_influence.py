"""One user's say in what the others see is bounded. The feeds are simulated."""

from typing import get_args

import numpy as np
import polars as pl
import pytest

from freshrank.config.models import ModelName
from freshrank.core.training.influence import PRIVATE, Influence
from freshrank.embedded.shell import Embedded
from freshrank.schema.examples import STEP, Step
from freshrank.schema.heads import BUILT_IN
from freshrank.schema.keys import keys_of
from freshrank.schema.queries import Rank
from tests.delayed import learn, live_feed
from tests.driver import small_settings

FLOOD = 20_000
OTHERS = [f"u{number}" for number in range(50)]


def with_flood(log, items, click=1):
    """One user's rows, spread over the second half of the log."""
    ts = np.linspace(log["ts"][log.height // 2], log["ts"][-1], FLOOD).astype(int)
    rows = {"user": "bot", "item": np.resize(items, FLOOD), "ts": ts, "click": click, "dislike": 0}
    return pl.concat([log, pl.DataFrame(rows).cast(log.schema)]).sort("ts", maintain_order=True)


def p_click(engine, users, item):
    return np.mean([engine.answer(Rank(user, [item])).items[0].p_click for user in users])


def frequency(engine, item):
    items = engine.trainer.bundle.items
    return items.frequencies(items.slots(keys_of([item])))[0]


@pytest.mark.parametrize("model", get_args(ModelName))
def test_a_flood_of_clicks_moves_an_item_for_its_user_alone(tmp_path, model):
    log, settings = live_feed(minutes=10, per_s=30), small_settings(model=model)
    item = log.group_by("item").agg(pl.col("click").mean()).sort("click", "item")["item"][50]
    flooded = with_flood(log, [item])
    with (
        Embedded(settings, tmp_path / "calm") as calm,
        Embedded(settings, tmp_path / "b") as engine,
    ):
        learn(calm, log)
        learn(engine, flooded)
        assert frequency(engine, item) < frequency(calm, item) + 5
        assert p_click(engine, OTHERS, item) < p_click(calm, OTHERS, item) + 0.07
        assert p_click(engine, ["bot"], item) > 0.9
        lists = [[one.item for one in ranking.items] for ranking in engine.rank(OTHERS)]
    assert sum(item in items for items in lists) <= 5
    learned = engine.trainer.tally.learned
    assert (learned.impressions, learned.clicks) == (flooded.height, flooded["click"].sum())


def test_a_flood_of_made_up_items_does_not_fill_the_catalogue(tmp_path):
    log = with_flood(live_feed(minutes=10, per_s=30), [f"fake-{n}" for n in range(FLOOD)], click=0)
    settings = small_settings(model="ftrl", learned_retrieval=False, max_items=1 << 16)
    with Embedded(settings, tmp_path) as engine:
        learn(engine, log)
        assert engine.trainer.bundle.count_items()[0] < 200 + 1000 + 9000 / 50 + 10


def shared(users, items, kind=Step.SHOWN, at=0, influence=None):
    steps, influence = np.zeros(len(users), STEP), influence or Influence(1 << 18, BUILT_IN)
    steps["kind"], steps["at"], steps["view_row"] = kind, at, np.arange(len(users))
    steps["item"], steps["user"] = items, users
    return influence.judge(steps, np.zeros(len(steps), int)) != PRIVATE


@pytest.mark.parametrize(("kind", "allowed"), [(Step.SHOWN, 5), (Step.CLICKED, 3)])
def test_a_user_has_a_few_events_on_an_item_and_as_many_again_the_next_day(kind, allowed):
    influence, same = Influence(64, BUILT_IN), np.ones(100, int)
    for day in range(3):
        assert shared(same, same, kind, day * 86_400_000, influence).sum() == allowed


def test_a_user_gains_a_fiftieth_of_the_others_events():
    users = np.where(np.arange(100_000) % 2, 1, 2 + np.arange(100_000))
    assert shared(users, np.arange(100_000))[users == 1].sum() == pytest.approx(2000, abs=5)


def test_a_small_busy_feed_of_equals_loses_nothing():
    rng = np.random.default_rng(0)
    assert shared(rng.integers(100, size=500_000), rng.integers(30, size=500_000)).mean() > 0.999
