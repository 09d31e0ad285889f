"""Arms in one trainer, through restarts, promotions and faults. All events are simulated."""

import copy
from contextlib import ExitStack

import numpy as np
import polars as pl
import pytest

from freshrank import Learner
from freshrank.config import Duration
from freshrank.core.training import carry_over
from freshrank.core.training.gates import Gates
from freshrank.core.training.stored import Stored
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.messages import Candidate
from tests.driver import small_settings
from tests.faulty_ranker import NAME, Faulty
from tests.simulated_log import simulated_log, totals

LOG = simulated_log(450).with_columns(number=pl.int_range(450) * 7 % 31)
THIRDS = list(LOG.iter_slices(150))
DEEP = {"model": "wide-deep"}
FASTER = {"wide": {"alpha": 0.3, "rows": 1 << 15}}
SMALL, KEEN = {"wide": {"rows": 1 << 12}}, {"objective": {"click": 1}}


def settings_of(**given):
    usual = {"model": "ftrl", "learned_retrieval": False, "window": Duration(8000)}
    return small_settings(**usual | {"attributes": {"emb": "vector"}} | given)


def stored_of(trainer):
    tally, roster = copy.deepcopy((trainer.tally, trainer.roster))
    return Stored(trainer.bundle.fingerprint, tally, trainer.snapshot(), 0, roster)


class Life(ExitStack):
    """A learner that can be restarted with other settings, with windows left open."""

    def __init__(self, folder, **given):
        super().__init__()
        self._folder = folder
        self.learner = self.enter_context(Learner(settings_of(**given)))
        for n in range(60):
            self.learner.item(f"i{n}", {"price": n * 3 % 17, "emb": [n % 3, n % 5, 1.0]})

    @property
    def trainer(self):
        return self.learner.shell.trainer

    def learn(self, *thirds):
        """Numbers and vectors are encoded in place, so every kind of token has some."""
        for third in thirds:
            for user, item, ts, click, dislike, _, number in THIRDS[third].iter_rows():
                shown = [Candidate(item, {"rank": number})]
                self.learner.user(user, {"age": int(user[1:])})
                self.learner.impression(user, shown, ts=ts, context={"hour": number})
                for send in np.compress([click, dislike], [Learner.click, Learner.dislike]):
                    send(self.learner, user, item, ts=ts)
            self.learner.advance()
            self.trainer.flush()  # as a save does
        return self

    def restart(self, **given):
        self.learner.save(self._folder)
        self.learner = self.enter_context(Learner.load(self._folder, settings_of(**given)))
        return self

    def promote(self, arm):
        self.learner.shell.promote(arm)
        return self

    def weights(self, arm="control"):
        rows = tables.snapshot(self.trainer.bundle.of_arm(arm).model.tables())
        return {name: raw.tobytes() for name, raw in rows.items()}

    def states(self):
        return {name: self.trainer.roster.state(name) for name in self.trainer.roster.arms}

    def owners(self):
        return self.trainer.bundle.assignment.owners()

    def assert_exact(self):
        self.learner.drain()
        tally, learned = self.trainer.tally, self.trainer.tally.learned
        assert (learned.impressions, learned.clicks, learned.dislikes) == totals(LOG)
        assert tally.skipped == {}


@pytest.fixture
def life(tmp_path):
    with ExitStack() as lives:
        yield lambda **given: lives.enter_context(Life(tmp_path / "saved", **given))


@pytest.fixture(scope="module")
def alone():
    """The weights and the loss that each model reaches with no arms and no restart."""
    found = {}
    for model in ("ftrl", "wide-deep"):
        with Life(None, model=model) as one:
            found[model] = one.learn(0, 1, 2).weights(), one.trainer.tally.log_loss
    return found


def test_each_ranker_learns_and_predicts_exactly_as_it_would_alone(life, alone):
    arms = {"b": DEEP, "c": {"objective": {"click": 1}}, "old": {"external": True, "share": 0.1}}
    both = life(arms=arms).learn(0, 1, 2)
    for arm, model in {"control": "ftrl", "b": "wide-deep"}.items():
        assert (both.weights(arm), both.trainer.roster.ranker(arm).tally.log_loss) == alone[model]
    assert len(both.trainer.arms.models) == 2
    assert both.trainer.bundle.of_arm("c").model is both.trainer.bundle.model
    assert both.states() == {"control": "serving", "b": "shadow", "c": "shadow", "old": "external"}


def test_adding_renaming_and_removing_arms_leaves_the_other_rankers_whole(life, alone):
    one = life(arms={"b": DEEP}).learn(0).restart(arms={"a": FASTER, "renamed": DEEP}).learn(1)
    assert len(one.trainer.open) > 20
    one.restart(arms={"renamed": DEEP}).learn(2)
    assert (one.weights(), one.weights("renamed")) == (alone["ftrl"][0], alone["wide-deep"][0])
    one.assert_exact()


def test_a_changed_top_level_model_leaves_an_arms_ranker_whole(life, alone):
    one = life(arms={"b": DEEP}).learn(0)
    one.restart(wide={"rows": 1 << 12}, arms={"b": DEEP | {"wide": {"rows": 1 << 15}}}).learn(1, 2)
    assert one.weights("b") == alone["wide-deep"][0]


def test_an_arm_whose_ranker_begins_anew_is_told_why(life, caplog):
    life(arms={"b": SMALL}).learn(0).restart(arms={"b": {"wide": {"rows": 1 << 11}}})
    assert "the ranker of arm b, because wide.rows was 4096 and is now 2048" in caplog.text


def test_an_added_arm_takes_users_only_when_it_has_learned_its_warm_up(life):
    one = life().learn(0)
    arms = {"b": FASTER | {"share": 0.3, "warm_up": 200}, "c": {"share": 0.1, "optimism": 0}}
    waiting, before = len(one.trainer.open), one.trainer.tally.learned.impressions
    one.restart(arms=arms).learn(1)
    learned = one.trainer.tally.learned.impressions - before
    assert one.states() == {"control": "serving", "b": "warming", "c": "serving"}
    assert one.trainer.roster.arms["b"].warm_up_left == 200 - learned
    assert one.trainer.roster.ranker("b").tally.predictions == learned > waiting > 0
    with pytest.raises(FreshrankError, match=f"warming up, with {200 - learned} labels"):
        one.promote("b")
    early = one.owners()
    assert set(early) == {"control", "c"}

    late = one.restart(arms=arms).learn(2).owners()
    assert (np.count_nonzero(late != early), set(late[late != early])) == (3000, {"b"})
    arms["b"]["warm_up"] = 10_000
    assert (one.restart(arms=arms).owners() == late).all()


def test_on_a_fresh_deployment_all_arms_start_together(life):
    one = life(arms={"b": FASTER | {"share": 0.5}})
    assert (one.states()["b"], one.trainer.bundle.assignment.since_ms) == ("serving", 0)


def test_a_promotion_lasts_through_restarts_and_its_undo_returns_to_the_shares_of_now(life):
    arms = {"b": FASTER, "c": {"share": 0.2, "optimism": 0}, "old": {"external": True}}
    one = life(arms=arms).learn(0)
    split = one.owners()
    for arm, reason in {None: "no arm is", "d": "no arm called 'd'", "old": "external"}.items():
        with pytest.raises(FreshrankError, match=reason):
            one.promote(arm)
    since_ms = one.promote("b").trainer.bundle.assignment.since_ms
    arms["c"]["share"] = 0.3
    assert set(one.restart(arms=arms).learn(1).owners()) == {"b"}
    assert one.trainer.bundle.assignment.since_ms == since_ms > 0
    undone = one.promote(None).owners()
    assert (np.count_nonzero(undone != split), set(undone[undone != split])) == (1000, {"c"})


def test_a_promoted_arm_becomes_the_control_and_the_old_control_can_stay_as_an_arm(life, alone):
    one = life(arms={"b": DEEP}).learn(0).promote("b")
    served = one.trainer.bundle.fingerprint
    one.restart(**DEEP, arms={"old": {"model": "ftrl"}}).learn(1)
    assert one.states() == {"control": "serving", "old": "shadow"}
    assert not carry_over.warm_up_left(one.trainer.tally, one.trainer.bundle.fingerprint, served)
    one.learn(2)
    assert (one.weights(), one.weights("old")) == (alone["wide-deep"][0], alone["ftrl"][0])


@pytest.mark.parametrize(
    ("promoted", "top_level", "then", "share"),
    [
        (SMALL, SMALL, {"wide": {"rows": 1 << 15}}, 0.1),  # the old control, held back
        (SMALL, SMALL | {"optimism": 0}, KEEN, 0.1),  # the next experiment
        (KEEN, KEEN, {"optimism": 0}, 0.1),
        (SMALL, {}, {"external": True}, 0.1),
        (SMALL, SMALL, SMALL, 1),  # moved up, and not yet deleted
        (SMALL, {"optimism": 0}, SMALL | KEEN, 1),  # tuned while it is promoted
    ],
)
def test_a_promotion_does_not_pass_to_the_next_arm_of_that_name(
    life, promoted, top_level, then, share
):
    one = life(arms={"b": promoted}).learn(0).promote("b")
    one.restart(**top_level, arms={"b": then | {"share": 0.1}})
    assert np.mean(one.owners() == "b") == share


@pytest.mark.parametrize(
    ("arm", "changed"),
    [
        ("b", {"arms": {"b": {"wide": {"rows": 1 << 12, "alpha": 0.01}}}}),
        ("control", SMALL | {"arms": {"c": {}}}),
    ],
)
def test_a_held_ranker_keeps_its_gates_copy_when_its_settings_change(life, arm, changed):
    one = life(arms={"b": SMALL}).learn(0).promote("b")
    good, served = one.weights("b")["wide.values"], stored_of(one.trainer)
    one.learn(1).trainer.roster.ranker("b").held = True
    gates, key = Gates(one.restart(**changed).trainer), one.trainer.roster.arms[arm].ranker
    gates.resume(served)
    assert not gates.passes(key) and not gates.withheld
    name = f"{one.trainer.arms.prefix(key)}model.wide.values"
    assert (
        tables.snapshot(gates.served([key]))[name].tobytes()
        == good
        != one.weights(arm)["wide.values"]
    )


def test_an_arm_that_was_deleted_by_mistake_comes_back_as_the_control(life):
    one = life(arms={"b": DEEP}).learn(0).promote("b")
    trained = one.weights("b")
    assert set(one.restart().owners()) == {"control"}
    assert one.restart(**DEEP).weights() == trained


def test_the_control_does_not_trade_its_ranker_for_one_that_is_still_warming_up(life):
    one = life().learn(0).restart(arms={"b": FASTER})
    trained = one.weights()
    assert one.restart(**FASTER).weights() == trained


@pytest.mark.parametrize(
    ("fault", "why"), [("raises", "out of order"), ("nan", "not finite"), ("exits", "SystemExit")]
)
def test_a_failing_arm_harms_no_other_and_its_users_go_to_the_control(
    life, alone, monkeypatch, fault, why
):
    arms = {"bad": {"model": NAME, "share": 0.5, "warm_up": 50}, "c": FASTER | {"share": 0.1}}
    one = life(arms=arms).learn(0).promote("bad")
    with monkeypatch.context() as patch:
        patch.setattr(Faulty, "fault", fault)
        one.learn(1)
    assert one.states() == {"control": "serving", "bad": "failed", "c": "serving"}
    assert set(one.owners()) == {"control", "c"}
    assert any(why in stall for stall in one.learner.status().stalls)
    with pytest.raises(FreshrankError, match=why):
        one.promote("bad")
    assert one.restart(arms=arms).states()["bad"] == "warming"
    assert one.learn(2).states()["bad"] == "serving"
    assert one.weights() == alone["ftrl"][0]
    one.assert_exact()


def test_a_ranker_that_writes_over_its_inputs_changes_no_other(life, alone, monkeypatch):
    monkeypatch.setattr(Faulty, "fault", "scribbles")
    one = life(arms={"bad": {"model": NAME}, "b": DEEP}).learn(0, 1, 2)
    assert one.states()["bad"] == "shadow"
    assert (one.weights(), one.weights("b")) == (alone["ftrl"][0], alone["wide-deep"][0])


def test_an_arm_that_cannot_be_built_has_failed_from_the_start(life):
    one = life(arms={"typo": {"model": "no_such_module:Mine", "share": 0.5}}).learn(0)
    assert set(one.owners()) == {"control"}
    assert "cannot be imported" in one.trainer.roster.trouble("typo")


def test_the_old_control_may_fail_under_a_promotion_but_cannot_then_be_returned_to(
    life, alone, monkeypatch
):
    one = life(model=NAME, arms={"b": {"model": "ftrl"}}).learn(0).promote("b")
    monkeypatch.setattr(Faulty, "fault", "raises")
    assert one.learn(1, 2).weights("b") == alone["ftrl"][0]
    with pytest.raises(FreshrankError, match="the control has failed"):
        one.promote(None)


def test_a_rollback_returns_every_ranker_and_one_that_came_later_warms_up_again(life):
    arms = {"b": {"wide": {"rows": 1 << 12}, "share": 0.2}}
    one = life(arms=arms).learn(0)
    target, weights = stored_of(one.trainer), one.weights("b")["wide.values"]
    one.restart(arms=arms | {"c": FASTER | {"share": 0.2, "warm_up": 100}}).learn(1)
    assert set(one.owners()) == {"control", "b", "c"}

    assert "lacks arm c" in "".join(carry_over.roll_back(one.trainer, target))
    one.trainer.decide_split(0)
    assert one.weights("b")["wide.values"] == weights
    assert one.states() == {"control": "serving", "b": "serving", "c": "warming"}


def test_an_arm_that_inherits_the_controls_untrained_ranker_warms_it_up(life):
    smaller, arm = {"wide": {"rows": 1 << 12}}, {"share": 0.5, "optimism": 0}
    one = life().learn(0).restart(**smaller, arms={"b": arm})
    assert one.restart(arms={"b": arm | smaller}).states()["b"] == "warming"


def test_a_forgotten_users_open_impressions_reach_no_ranker(life):
    one = life(arms={"b": DEEP}).learn(0)
    user = THIRDS[0]["user"][-1]
    one.learner.shell.learn(one.learner.shell.partition.forget([user]))
    one.learner.drain()
    tally = one.trainer.tally
    assert tally.skipped["forgotten"]
    assert one.trainer.roster.ranker("b").tally.predictions == tally.predictions < 150
