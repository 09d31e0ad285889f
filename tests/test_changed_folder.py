"""A saved folder that is opened with other settings. All events are simulated."""

import polars as pl
import pytest

from freshrank import Learner
from tests.driver import small_settings
from tests.simulated_log import simulated_log

LOG = simulated_log(1200).with_columns(like=pl.col("click") * (pl.col("item").str.len_chars() == 2))
ITEMS = [f"i{number}" for number in range(60)]


def predicted(learner, kind):
    entries = learner.rank("stranger", ITEMS).items
    return {e.item: e.p_click if kind == "click" else e.predicted[kind] for e in entries}


@pytest.mark.parametrize("model", ["ftrl", "dfn"])
def test_kinds_come_and_go_with_windows_open_and_the_other_heads_stay(model, caplog):
    settings = small_settings(model=model, learned_retrieval=False, feedback={"like": {}})
    with Learner(settings) as learner:
        learner.learn(LOG)
        now = learner.clock
        learner.impression("ann", ITEMS[:3], ts=now + 1)
        learner.click("ann", ITEMS[0], ts=now + 2)
        learner.advance(now + 3)
        clicks, likes = predicted(learner, "click"), predicted(learner, "like")
        learner.save("state")
    assert max(likes.values()) > 2 * min(likes.values())

    with Learner.load(
        "state", small_settings(model=model, learned_retrieval=False, feedback={"buy": {}})
    ) as learner:
        assert predicted(learner, "click") == pytest.approx(clicks, abs=1e-6)
        learner.save("state")
    assert "Set aside: the prediction of like" in caplog.text
    assert "Beginning anew: the prediction of buy" in caplog.text

    with Learner.load("state", settings) as learner:
        assert predicted(learner, "click") == pytest.approx(clicks, abs=1e-6)
        assert predicted(learner, "like") == pytest.approx(likes, abs=1e-6)
        learner.action("ann", ITEMS[0], "like", ts=now + 4)
        learner.drain()
        learned, skipped = learner.status().learned, learner.status().skipped
    assert (learned.impressions, learned.clicks) == (LOG.height + 3, LOG["click"].sum() + 1)
    # The last like is on an impression that was open while its kind was not declared.
    assert (learned.actions, sum(skipped.values())) == ({"like": LOG["like"].sum()}, 1)


def test_another_model_keeps_the_users_and_the_old_one_returns():
    user, disliked = LOG.filter(dislike=1).row(0)[:2]
    with Learner(small_settings(model="ftrl", learned_retrieval=False)) as learner:
        learner.learn(LOG.drop("like"))
        clicks, state = predicted(learner, "click"), learner.inspect(user)
        learner.save("state")
    with Learner.load("state", model="wide-deep", max_items=512) as learner:
        assert predicted(learner, "click") != pytest.approx(clicks, abs=0.05)
        assert len(learner.inspect(user).clicks) == len(state.clicks) > 0
        assert not learner.rank(user, [disliked]).items
        learner.save("state")
    with Learner.load("state", model="ftrl", max_items=1024) as learner:
        assert (predicted(learner, "click"), learner.inspect(user)) == (clicks, state)
