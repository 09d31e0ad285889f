"""Each user is served from their arm. The feeds are simulated."""

import msgspec
import numpy as np
import pytest

from freshrank import Learner
from freshrank.core.serving.scorer import Scorer
from freshrank.embedded import lists
from freshrank.errors import FreshrankError, RuleError
from tests.simulated_log import simulated_log

USERS, STRANGERS = [f"u{n}" for n in range(40)], [f"new-{n}" for n in range(40)]
ODD = {"lists": {"where": "item.odd = true"}, "objective": {"click": 1, "dislike": -9}}
NIGHTLY = {"external": True, "share": 0.25}


def trained(learner):
    for n in range(60):
        learner.item(f"i{n}", {"odd": n % 2 == 1, "author": n // 6})
    learner.learn(simulated_log(400, users=len(USERS)))
    return learner


@pytest.fixture
def new(new_learner):
    """Its users' lists are published. The arm `b` shows only odd items, unless it is changed."""

    def make(**changes):
        arms = {"b": ODD | {"share": 0.35} | changes, "nightly": NIGHTLY}
        learner = trained(new_learner(arms=arms, top_k=8, list_refresh_rate=0))
        standing(learner)
        return learner

    return make


@pytest.fixture
def ranked(monkeypatch):
    """The users for whom a ranker has worked from now on, in that order."""
    found, gather = [], Scorer.gather

    def noting(self, serving, users, *others):
        found.extend(filter(None, users))
        return gather(self, serving, users, *others)

    monkeypatch.setattr(Scorer, "gather", noting)
    return found


def standing(learner):
    return {user: learner.published(user) for user in USERS}


def in_arm(learner, arm, users=USERS):
    found = [user for user in users if learner.arm(user) == arm]
    assert found
    return found


def names(ranking):
    return [entry.item for entry in ranking.items]


def are_odd(ranking):
    return bool(ranking.items) and all(int(name[1:]) % 2 for name in names(ranking))


def test_an_arms_users_get_what_a_learner_with_only_its_settings_would_give(new_learner):
    rail = {"where": "item.author < 8", "top_k": 5}
    changes = {"model": "wide-deep", "explore_share": 0.4, "optimism": 1, "share": 0.5}
    changes["surfaces"] = {"rail": {"max_per": {"author": 1}, "top_k": 3}}
    learner = trained(new_learner(arms={"b": ODD | changes}, surfaces={"rail": rail}, top_k=8))

    def answers(one, user):
        return [
            one.published(user),
            one.published(user, "rail"),
            one.recommend(user, k=3, anchor="i1", explain=True),
            one.recommend(user, surface="rail"),
            one.rank(user, ["i0", "i1", "i3"]),
            one.inspect(user),
        ]

    for arm in "control", "b":
        with Learner(learner.settings.of_arm(arm)) as alone:
            trained(alone)
            for user in in_arm(learner, arm)[:3]:
                expected = answers(alone, user)
                assert b'"arm"' not in msgspec.json.encode(expected)
                named = [msgspec.structs.replace(one, arm=arm) for one in expected]
                assert answers(learner, user) == named
            stranger = in_arm(learner, arm, STRANGERS)[0]
            assert learner.recommend(stranger).items == alone.recommend(stranger).items
    explored = [one for user in in_arm(learner, "b") for one in learner.recommend(user).items]
    assert 0.15 < np.mean([one.propensity is not None for one in explored]) < 0.4


def test_a_round_of_several_arms_keeps_its_order_and_shares_the_item_views(new):
    learner = new(lists={"max_per": {"author": 2}})
    assert learner.shell.rank(USERS) == list(map(learner.recommend, USERS))
    control, *others = learner.shell._arms.split.in_use
    assert [one._item_views is control._item_views for one in others] == [True, True]


def test_a_promotion_lists_only_the_moved_users_and_the_active_first(new, ranked, monkeypatch):
    learner = new()
    before, moved = standing(learner), [user for user in USERS if learner.arm(user) != "b"]
    for arm in "control", "b":
        default = learner.published(in_arm(learner, arm, STRANGERS)[0])
        assert (default.user, default.arm, are_odd(default)) == ("", arm, arm == "b")
    ranked.clear()
    monkeypatch.setattr(lists, "MAX_LISTS_IN_A_ROUND", 5)
    learner.promote("b")
    assert not ranked and are_odd(learner.recommend(moved[0]))
    ranked.clear()

    learner.advance(learner.clock + 1)
    held = {user: made for user, (made, _) in learner.shell.lists.of("default", 0)._lists.items()}
    assert ranked == sorted(moved, key=lambda user: -before[user].as_of)[:5]
    assert all(held[user] == before[user] for user in USERS if user not in ranked)

    after = standing(learner)
    assert sorted(ranked) == sorted(moved)
    assert all(one.arm == "b" and are_odd(one) for one in after.values())
    assert are_odd(learner.published("nobody-1")) and learner.published("nobody-1").arm == "b"
    assert all(int(one.item[1:]) % 2 for one in learner.similar("i1"))

    ranked.clear()
    learner.undo_promotion()
    assert [one.arm for one in standing(learner).values()] == [one.arm for one in before.values()]
    assert sorted(ranked) == sorted(in_arm(learner, "control"))
    with pytest.raises(FreshrankError, match="no arm is promoted"):
        learner.undo_promotion()
    with pytest.raises(FreshrankError, match="no arm called 'c'"):
        learner.promote("c")
    learner.advance(learner.clock + 1)  # a refusal breaks nothing


def test_a_list_is_mended_by_its_own_arms_rules_and_keeps_its_arm(new, ranked):
    learner = new(lists={"where": "item.odd = true", "max_age": "1h"})
    before, ours = standing(learner), in_arm(learner, "b")
    shared = {*names(before[ours[0]])} & {*names(before[in_arm(learner, "control")[0]])}
    turned, aged = sorted(shared)[:2]
    ranked.clear()
    learner.item(turned, {"odd": False})
    learner.item(aged, {"odd": True, "published": learner.clock - 3_599_000})
    assert aged in names(learner.published(ours[0]))
    learner.advance(learner.clock + 2000)
    for user, now in standing(learner).items():
        kept = [one for one in before[user].items if one.item not in (turned, aged)]
        expected = msgspec.structs.replace(before[user], items=kept) if user in ours else None
        assert now == (expected or before[user])
    assert not ranked


def test_an_external_arms_users_get_a_marker_and_keep_their_past(new, ranked, tmp_path):
    learner = new()
    user, stranger = in_arm(learner, "nightly")[0], in_arm(learner, "nightly", STRANGERS)[0]
    ranked.clear()
    learner.impression(user, ["i1", "i3"], ts=learner.clock + 1)
    learner.dislike(user, "i1", ts=learner.clock + 2)
    learner.advance()
    for one in user, stranger:
        for answer in learner.published(one), learner.recommend(one), learner.rank(one, ["i3"]):
            assert (answer.user, answer.arm, answer.external) == (one, "nightly", True)
            assert not answer.items
    assert learner.published(user).as_of == learner.clock and not ranked
    with pytest.raises(RuleError, match="no surface"):
        learner.recommend(user, surface="rail")

    learner.save(tmp_path / "saved")
    with Learner.load(tmp_path / "saved") as loaded:
        assert loaded.published(user) == learner.published(user)
        loaded.promote("b")
        assert are_odd(loaded.published(user)) and not loaded.published(user).external
        assert [one.reason for one in loaded.rank(user, ["i1", "i3"]).dropped] == ["disliked"]


def test_only_what_an_arm_of_ours_served_counts_towards_served_calibration(new):
    learner = new()
    ours, leaving = in_arm(learner, "b")[0], in_arm(learner, "nightly")[0]
    learner.promote("b")
    firsts = {user: learner.published(user).items[0] for user in (ours, leaving)}
    learner.undo_promotion()
    assert learner.published(leaving).external
    for user, first in firsts.items():
        learner.impression(user, [first.item], ts=learner.clock + 1)
    learner.drain()
    assert learner.shell.partition.served.clicks == (firsts[ours].p_click, 0)


@pytest.mark.parametrize("fault", ["raises ZeroDivisionError", "gives scores that are not finite"])
def test_the_control_stands_in_for_a_ranker_that_fails_and_is_counted_for_its_users(
    new, monkeypatch, tmp_path, fault
):
    learner = new(wide={"rows": 1 << 14})
    before, ours = standing(learner), in_arm(learner, "b")
    model = learner.shell.trainer.bundle.of_arm("b").model
    sound = model.predict

    def predict(batch):
        if "raises" in fault:
            raise ZeroDivisionError
        return sound(batch)._replace(predicted=sound(batch).predicted * np.nan)

    with monkeypatch.context() as patch:
        patch.setattr(model, "predict", predict)
        with pytest.raises(RuleError):
            learner.rank(ours[0], ["i1"], surface="rail")
        assert not learner.status().stalls
        made = learner.shell.rank(USERS)
        assert {one.arm for one in made} == {"control", "nightly"}
        counted = {arm.name: arm.impressions for arm in learner.status().arms}
        for user, now in standing(learner).items():
            if user in ours:
                assert (now.arm, len(now.items), are_odd(now)) == ("control", 8, False)
            else:
                assert now == before[user]
    learner.impression(ours[0], ["i2"], ts=learner.clock + 1)
    learner.drain()
    status, counted["control"] = learner.status(), counted["control"] + 1
    assert {arm.name: arm.impressions for arm in status.arms} == counted
    assert (learner.arm(ours[0]), status.arms[1].state) == ("control", "failed")
    assert status.tests[1].ended_by == "b stopped taking users"
    (stall,) = status.stalls
    assert f"Arm b has failed and serves nobody: its ranker {fault}" in stall
    with pytest.raises(FreshrankError, match=fault):
        learner.promote("b")
    learner.save(tmp_path / "saved")
    with Learner.load(tmp_path / "saved") as loaded:
        assert are_odd(loaded.published(ours[0])) and not loaded.status().stalls


def test_rows_that_no_ranker_can_score_fail_no_arm(new, monkeypatch):
    learner = new(wide={"rows": 1 << 14})
    user = in_arm(learner, "b")[0]
    with monkeypatch.context() as patch:
        patch.setattr(type(learner.shell.trainer.bundle.model), "predict", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            learner.shell.rank([user])
    assert learner.recommend(user).arm == "b"


def test_an_arm_that_cannot_be_built_here_is_named_and_the_control_stands_in(new):
    learner = new()
    del learner.shell.trainer.bundle.arms["b"]  # as in a worker that lacks its class
    learner.shell._arms.follow()
    assert learner.published(in_arm(learner, "b")[0]).arm == "control"
    (stall,) = learner.status().stalls
    assert "arm b: a worker cannot build it" in stall and "[arms.b]" in stall


def test_an_arms_rule_that_reads_the_user_lists_newcomers_and_its_faults_name_it(new):
    learner = new(lists={"where": "item.author < user.age OR item.autor = 1"})
    newcomer = in_arm(learner, "b", STRANGERS)[0]
    learner.user(newcomer, {"age": 1})
    assert {*names(learner.published(newcomer))} == {f"i{n}" for n in range(6)}
    assert "In the arm b: The rules of [lists] read item.autor" in learner.status().stalls[-1]
