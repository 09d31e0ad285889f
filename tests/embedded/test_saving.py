"""`Learner.save` and `Learner.load`."""

import json
from pathlib import Path

import polars as pl
import pytest

from freshrank import FreshrankError, Learner
from freshrank.config import Settings
from freshrank.config.names import walk
from freshrank.config.saving import to_save
from freshrank.core.training import checkpoint
from freshrank.embedded.saved_state import Generation
from freshrank.inputs.files import read_log
from freshrank.replay.run import replay
from freshrank.schema.events import tokens_of
from freshrank.schema.keys import keys_of
from freshrank.state.folder import adopt
from tests.driver import small_settings
from tests.simulated_log import KINDS, report, simulated_log, with_actions

LOG = with_actions(simulated_log(600))
USERS, ITEMS = [f"u{n}" for n in range(0, 80, 7)], [f"i{n}" for n in range(60)]


def all_that_shows(learner):
    calls = learner.published, learner.recommend, learner.inspect
    answers = [[call(user) for call in calls] + [learner.rank(user, ITEMS)] for user in USERS]
    return learner.clock, learner.status(), learner.settings, answers


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("given", [{}, {"model": "dfn", "learned_retrieval": True}], ids=str)
def test_a_loaded_learner_goes_on_exactly_as_the_saved_one(new_learner, given, monkeypatch):
    monkeypatch.setenv("FRESHRANK_DEVICE", "cpu")
    first = new_learner(feedback=KINDS, explore_share=0, **given)
    for n in range(60):
        first.item(f"i{n}", {"tag": n % 3})
    report(first, LOG[:300], delay_ms=500)
    first.advance()
    first.remove_item("i1")
    first.user("u7", {"country": "DE"})
    report(first, LOG[300:400], delay_ms=500)
    first.save("state")
    before = files_in("state")

    with Learner.load("state") as second:
        assert second.status().open_impressions and second.status().lag
        assert all_that_shows(second) == all_that_shows(first)
        for learner in (first, second):
            report(learner, LOG[400:], delay_ms=500)
            learner.advance(LOG["ts"].max() + 60_000)
        assert second.status().learned.impressions == LOG.height
        assert all_that_shows(second) == all_that_shows(first)
    assert files_in("state") == before


@pytest.mark.parametrize("rules", [{}, {"where": "item.tag < 3"}], ids=str)
def test_items_listed_just_before_a_save_are_as_likely_for_both_learners(new_learner, rules):
    first = new_learner(model="dfn", top_k=5, candidates=6, optimism=10, lists=rules)
    for n in range(600):
        first.item(f"i{n}", {"tag": n % 4})
    rows = range(3000)  # every item is shown, so optimism favours the new ones
    shown = {"user": [f"u{n % 80}" for n in rows], "item": [f"i{n % 600}" for n in rows]}
    first.learn(pl.DataFrame(shown | {"ts": LOG["ts"][0], "click": [n % 7 == 0 for n in rows]}))
    first.recommend("u0")
    for n in range(6):  # too few for the first pass to make its pool anew
        first.item(f"new{n}", {"tag": 1})
    first.save("state")
    with Learner.load("state") as second:
        assert list(map(second.recommend, USERS)) == list(map(first.recommend, USERS))


def test_another_objective_needs_no_retraining_and_replaces_the_saved_one(new_learner):
    learner = new_learner(feedback=KINDS, objective={"click": 1}, explore_share=0)
    learner.learn(LOG)
    learner.published("u0")
    learner.save("state")
    with Learner.load("state", objective={"like": 2}, wide={"alpha": 0.2}) as loaded:
        assert loaded.settings.wide.rows == learner.settings.wide.rows
        assert loaded.status().learned == learner.status().learned
        for scored in loaded.published("u0").items:
            assert scored.score == pytest.approx(2 * scored.predicted["like"])


def test_another_model_keeps_the_users_and_setting_it_back_returns_the_old_one(learner):
    learner.learn(LOG)
    learner.save("state")
    with Learner.load("state", model="wide-deep") as other:
        assert other.inspect("u0") == learner.inspect("u0")
        other.save("state")
    with Learner.load("state", model="ftrl") as again:
        assert again.rank("u0", ITEMS).items == learner.rank("u0", ITEMS).items


def test_the_saved_settings_win_over_the_file_and_hold_no_secret(new_learner, monkeypatch):
    login = {"mechanism": "PLAIN", "username": "u", "password": "hunter2"}
    learner = new_learner(top_k=3, security=login, http_token="hunter2", threads=1)
    learner.save("state")
    assert not [path for path, raw in files_in("state").items() if b"hunter2" in raw]
    Path("freshrank.toml").write_text("top_k = 5\nuser_cache_mb = 7\n[feedback.like]")
    monkeypatch.setenv("FRESHRANK_WINDOW", "1s")
    with Learner.load("state") as loaded:
        assert to_save(loaded.settings) == to_save(learner.settings)
        assert (loaded.settings.top_k, loaded.settings.user_cache_mb) == (3, 7)

    secrets = [
        one.name for one in walk(Settings) if "password" in one.name[-1] or "token" in one.name[-1]
    ]
    assert secrets and not [name for name in secrets if name[0] in to_save(learner.settings)]


def test_the_catalogue_keeps_its_order_its_removals_and_its_bound(new_learner):
    learner = new_learner(max_catalogue=3)
    items = pl.DataFrame({"item": [*"abcd"], "topic": [*"wxyz"]})
    learner.learn(LOG[:5], items=items)
    for n in range(20):
        learner.remove_item(f"gone-{n}")
    learner.item("c", {"topic": "new"})
    learner.save("state")
    listed = Generation.numbered(Path("state"), 1).read_items()
    assert list(listed) == [*"bcd", "gone-17", "gone-18", "gone-19"]
    with Learner.load("state") as loaded:
        found = loaded.shell.catalogue.attributes(keys_of("abcd"))
        assert [one.reason for one in loaded.rank("ann", ["gone-19"]).dropped] == ["removed"]
    expected = [[], *(tokens_of("item", {"topic": topic}) for topic in ("x", "new", "z"))]
    assert [found.row(row).tolist() for row in range(4)] == expected


def test_a_save_that_fails_leaves_the_last_one_and_the_learner_whole(learner, monkeypatch):
    learner.learn(LOG[:300])
    learner.save("state")
    before = files_in("state")
    learner.learn(LOG[300:])

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FreshrankError, match="No space left"):
        patch.setattr(checkpoint, "save", full)
        learner.save("state")
    assert files_in("state") == before
    learner.save("state")
    assert [path.name for path in Path("state").glob("replay-*")] == ["replay-2"]
    with Learner.load("state") as loaded:
        assert loaded.status().learned.impressions == LOG.height


def test_a_load_that_a_save_overtakes_gives_the_newer_state(learner, monkeypatch):
    learner.save("state")
    learner.learn(LOG)
    read_items = Generation.read_items

    def overtaken(generation):
        monkeypatch.setattr(Generation, "read_items", read_items)
        learner.save("state")
        return read_items(generation)

    monkeypatch.setattr(Generation, "read_items", overtaken)
    with Learner.load("state") as loaded:
        assert loaded.status().learned.impressions == LOG.height


def test_replay_and_a_learner_continue_each_others_folders(learner):
    learner.learn(LOG[:200])
    learner.save("state")
    settings = learner.settings.model_copy(update={"state": Path("state")})
    replay(settings, read_log(LOG[200:400]), {}, {})
    learner.learn(LOG[200:400])
    with Learner.load("state") as loaded:
        with pytest.raises(FreshrankError, match="already learned"):
            loaded.learn(LOG[200:400])
        assert loaded.learn(LOG[400:]) == learner.learn(LOG[400:])


def test_a_folder_without_settings_takes_its_sizes_from_its_model(learner):
    learner.learn(LOG)
    learner.save("state")
    pointer = Path("state/replays.json")
    saved = json.loads(pointer.read_text())
    pointer.write_text(json.dumps({name: saved[name] for name in ("generation", "checksum")}))
    with Learner.load("state") as loaded:
        assert loaded.rank("u0", ITEMS).items == learner.rank("u0", ITEMS).items


def test_a_folder_that_holds_no_whole_save_is_refused_with_the_cause(new_learner):
    with pytest.raises(FreshrankError, match="nothing is saved in missing"):
        Learner.load("missing")
    assert not Path("missing").exists()

    learner = new_learner(feedback=KINDS)
    learner.action("ann", "a", "like", ts=0)
    learner.save("state")
    with pytest.raises(FreshrankError, match="did you mean objective"):
        Learner.load("state", objectives={"click": 1})
    Path("state/replay-1/waiting.json").write_text("{")
    with pytest.raises(FreshrankError, match=r"cannot read .*waiting\.json"):
        Learner.load("state", small_settings(model="ftrl", learned_retrieval=False))

    adopt(Path("state"), "a deployment")
    with pytest.raises(FreshrankError, match="belongs to a deployment"):
        Learner.load("state")
    with pytest.raises(FreshrankError, match="holds the state of a deployment"):
        learner.save("state")


@pytest.mark.parametrize("kinds", [{}, {"like": {"value": True}}], ids=["removed", "now a number"])
def test_waiting_feedback_of_a_kind_that_has_gone_is_skipped_on_loading(new_learner, kinds):
    learner = new_learner(feedback={"like": {}})
    learner.impression("ann", ["a"], ts=0)
    learner.action("ann", "a", "like", ts=1)
    learner.click("ann", "a", ts=2)
    learner.save("state")
    with Learner.load("state", feedback=kinds) as loaded:
        loaded.drain()
        status = loaded.status()
    assert (status.learned.impressions, status.learned.clicks) == (1, 1)
    assert status.skipped["unknown_kind"] == sum(status.skipped.values()) == 1
