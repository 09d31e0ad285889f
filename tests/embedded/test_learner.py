"""`Learner`: its calls, its clock, its settings and its cleaning up."""

import gc
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from freshrank import FreshrankError, InvalidEventError, Learner
from freshrank.embedded import inbox
from tests.driver import small_settings
from tests.simulated_log import KINDS, START_MS, report, simulated_log, totals, with_actions

LOG = with_actions(simulated_log(600).unique("ts", maintain_order=True))
ITEMS = [f"i{n}" for n in range(60)]


def names(ranking):
    return [scored.item for scored in ranking.items]


@pytest.mark.parametrize("model", ["ftrl", "dfn"])
def test_calls_in_any_order_and_any_batches_teach_what_the_log_does(
    new_learner, monkeypatch, model
):
    whole, called = (new_learner(model=model, feedback=KINDS) for _ in range(2))
    whole.learn(LOG)
    monkeypatch.setattr(inbox, "BATCH_EVENTS", 100)
    report(called, LOG.sample(fraction=1, shuffle=True, seed=1))
    assert called.status().learned.events == 0
    called.drain()

    learned = called.status().learned
    assert (learned.impressions, learned.clicks, learned.dislikes) == totals(LOG)
    assert learned.actions == {"like": LOG["like"].sum(), "watch_ms": (LOG["watch_ms"] > 0).sum()}
    assert learned == whole.status().learned
    ours, theirs = (
        {one.item: [one.score, one.p_click, *one.predicted.values()] for one in ranked.items}
        for ranked in (called.rank("u1", ITEMS), whole.rank("u1", ITEMS))
    )
    assert list(ours) == list(theirs)
    # A network's products round by the size of their batch.
    np.testing.assert_allclose([*ours.values()], [*theirs.values()], 1e-6 * (model == "dfn"))


def test_the_clock_goes_to_the_later_of_the_target_and_the_newest_event_and_never_back(learner):
    learner.advance()
    assert learner.clock is None
    learner.impression("ann", ["a", "b"], ts=5000)
    learner.advance(1000)
    assert (learner.clock, learner.status().open_impressions) == (5000, 2)
    learner.advance(60_000)
    learner.advance(2000)
    assert (learner.clock, learner.status().learned.impressions) == (60_000, 2)

    learner.click("ann", "a", ts=6000)  # late, and so a correction
    learner.advance()
    assert (learner.clock, learner.status().learned.clicks) == (60_000, 1)


def test_an_event_without_a_time_happens_now(learner):
    began_ms = time.time_ns() // 10**6
    learner.impression("ann", ["a"])
    learner.click("ann", "a")
    learner.drain()
    assert began_ms <= learner.clock <= time.time_ns() // 10**6
    assert learner.status().learned.clicks == 1


def test_numpys_values_and_datetimes_mean_what_pythons_do(new_learner):
    plain, other = (new_learner(feedback=KINDS) for _ in range(2))
    moment = datetime.fromtimestamp(START_MS / 1000, UTC)
    plain.item("1", {"size": 2, "tags": ["x", "y"]})
    plain.impression("7", ["1", "2"], ts=START_MS, context={"ad": True})
    plain.click("7", "1", ts=START_MS + 1000)
    plain.action("7", "1", "watch_ms", value=80.0, ts=START_MS + 2000)
    plain.advance(START_MS + 60_000)
    other.item(np.int32(1), {"size": np.int64(2), "tags": np.array(["x", "y"])})
    other.impression(np.int64(7), np.arange(1, 3), ts=moment, context={"ad": np.True_})
    other.click(7, np.str_("1"), ts=np.datetime64(START_MS + 1000, "ms").astype("M8[ns]"))
    other.action(7, 1, "watch_ms", value=np.float32(80), ts=np.int64(START_MS + 2000))
    other.advance(moment + timedelta(minutes=1))
    assert plain.status().learned.events == 4
    assert other.rank(np.int64(7), np.arange(1, 3)) == plain.rank("7", ["1", "2"])


def test_bad_input_raises_at_once_and_loses_nothing(new_learner):
    learner = new_learner(feedback=KINDS)
    learner.impression("ann", ["a"], ts=START_MS)
    for complaint, call in [
        (r"\$\.user", lambda: learner.click("", "a")),
        (r"\$\.user", lambda: learner.recommend(None)),
        (r"\$\.user", lambda: learner.published(1.5)),
        (r"\$\.item", lambda: learner.similar(["a"])),
        (r">= 1 - at `\$\.k", lambda: learner.similar("a", k=0)),
        (r"\$\.items", lambda: learner.rank("ann", range(1001))),
        ("257 values", lambda: learner.rank("ann", ["a"], context={"n": list(range(257))})),
        ("`nested` is nested", lambda: learner.item("a", {"nested": {"a": 1}})),
        ("got `object`", lambda: learner.user("ann", {"a": object()})),
        ("epoch seconds", lambda: learner.advance(time.time())),
        ("check its unit", lambda: learner.click("ann", "a", ts=1000 * START_MS)),
        ("check its unit", lambda: learner.click("ann", "a", ts=-1)),
        ("with a zone", lambda: learner.advance(datetime(2026, 1, 1))),
        ("with a zone", lambda: learner.advance(np.datetime64("NaT"))),
        ("click, dislike, like, watch_ms", lambda: learner.action("ann", "a", "share")),
        ("needs a `value`", lambda: learner.action("ann", "a", "watch_ms")),
        ("takes no `value`", lambda: learner.action("ann", "a", "like", value=1)),
        ("0 or more", lambda: learner.action("ann", "a", "watch_ms", value=-1)),
        ("finite", lambda: learner.action("ann", "a", "watch_ms", value=np.nan)),
    ]:
        with pytest.raises(InvalidEventError, match=complaint):
            call()
    assert (learner.status().lag, learner.clock) == (1, None)
    learner.drain()
    assert learner.status().learned.events == 1


def test_an_event_is_a_copy_of_what_was_passed(learner):
    shown = ["a", "b"]
    learner.impression("ann", shown, ts=0)
    shown.append("c")
    learner.drain()
    assert learner.status().learned.impressions == 2


def test_too_many_waiting_events_are_refused_until_they_are_applied(learner, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_WAITING", 3)
    learner.impression("ann", ["a", "b"], ts=0)
    with pytest.raises(FreshrankError, match=r"call advance\(\)"):
        learner.impression("bob", ["a", "b"], ts=1)
    learner.advance()
    learner.impression("bob", ["a", "b"], ts=1)
    learner.drain()
    assert learner.status().learned.impressions == 4


def test_calls_about_items_and_users_apply_at_once(learner):
    for n in range(300):
        learner.user(n, {"keen": n % 2 == 0})
        learner.impression(n, "a", ts=1000 * n)
        if n % 2 == 0:
            learner.click(n, "a", ts=1000 * n + 1)
    learner.drain()
    learner.user("keen", {"keen": True})
    learner.user("idle", {"keen": False})
    keen, idle = (learner.rank(user, ["a"]).items[0].p_click for user in ("keen", "idle"))
    assert keen > idle + 0.1
    learner.item("b")
    learner.remove_item("a")
    assert names(learner.recommend("keen")) == ["b"]


def test_an_undone_dislike_unblocks_its_item_in_the_order_of_the_calls(learner):
    learner.item("a")
    for undone in (False, True):
        learner.action("ann", "a", "dislike", undo=not undone, ts=5)
        learner.action("ann", "a", "dislike", undo=undone, ts=5)
        learner.advance()
        assert names(learner.recommend("ann")) == names(learner.published("ann")) == ["a"] * undone


def test_rank_takes_a_context_and_names_the_attributes_of_a_frame(learner):
    log = LOG.with_columns(click=LOG["context.tab"] == "home")
    learner.learn(log, items=log.select("item", brand=log["item"].str.slice(1, 1) + "x"))
    home, search = (learner.rank("u1", ["i1"], context={"tab": tab}) for tab in ("home", "search"))
    assert home.items[0].p_click > 0.6 > 0.4 > search.items[0].p_click

    learner.learn(
        LOG.with_columns(ts=LOG["ts"] + 10**7, click=LOG["item"].str.starts_with("i1")),
    )
    (entry,) = learner.rank("new", ["i1"], explain=True).items
    assert "item.brand=1x" in [part.feature for part in entry.explanation.wide]


def test_items_that_are_clicked_together_are_similar_and_have_vectors(new_learner):
    learner, rng = new_learner(learned_retrieval=True), np.random.default_rng(0)
    for n in range(1500):
        user = n % 100
        learner.click(user, f"{'ab'[user % 2]}{rng.integers(10)}", ts=1000 * n)
    learner.drain()
    learner.remove_item("a9")
    similar = learner.similar("a0", k=5)
    assert [one.item[0] for one in similar] == ["a"] * 5
    assert learner.similar("unknown") == []
    items, vectors = learner.item_vectors()
    assert len(items) == len(vectors) == 19
    with pytest.raises(FreshrankError, match="learned_retrieval"):
        new_learner().item_vectors()


def test_threads_share_a_learner(learner):
    def visit(user):
        for n in range(50):
            learner.impression(user, [f"i{n}"], ts=n)
            learner.advance()
            assert learner.recommend(user).items

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(visit, range(4)))
    learner.drain()
    assert learner.status().learned.impressions == 200


def test_keywords_win_over_variables_and_those_over_the_file(monkeypatch):
    Path("freshrank.toml").write_text("top_k = 3\nseed = 3\nmodel = 'ftrl'\nstate = 'live'")
    monkeypatch.setenv("FRESHRANK_SEED", "4")
    monkeypatch.setenv("FRESHRANK_WINDOW", "4s")
    with Learner(
        window=timedelta(seconds=5), learned_retrieval=False, wide={"rows": 64}
    ) as learner:
        settings = learner.settings
    assert (settings.top_k, settings.seed, settings.window, settings.wide.rows) == (3, 4, 5000, 64)
    assert not Path("live").exists()
    with pytest.raises(FreshrankError, match="did you mean window"):
        Learner(windw="5s")


def test_the_temporary_folder_goes_when_a_learner_is_closed_or_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    closed, dropped = (Learner(small_settings(model="ftrl", learned_retrieval=False)) for _ in "ab")
    assert len(list(tmp_path.iterdir())) == 2
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    assert not list(tmp_path.iterdir())
    for call in (closed.advance, lambda: closed.click("ann", "a"), lambda: closed.save("state")):
        with pytest.raises(FreshrankError, match="closed"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["dropped", "call_dropped"])
def test_a_kind_may_be_named_like_one_of_the_models_tables(new_learner, name):
    learner = new_learner(feedback={name: {}})
    learner.impression("ann", ["a"], ts=0)
    learner.action("ann", "a", name, ts=1)
    learner.drain()
    status = learner.status()
    assert (status.learned.actions, status.dropped_updates) == ({name: 1}, 0)
