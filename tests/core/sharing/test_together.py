"""Several trainers against one, on simulated events with late clicks and declared kinds."""

import ipaddress
import sys
import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from freshrank.config import Duration
from freshrank.core.sharing import leader as leading
from freshrank.core.sharing.group import TrainerLostError
from freshrank.core.sharing.leader import Leader
from freshrank.core.sharing.rules import When
from freshrank.core.sharing.shares import Shares
from freshrank.core.training import checkpoint
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log
from freshrank.kernels import tables
from freshrank.models import slate_sample
from freshrank.models.factors.vectors import SIDES
from freshrank.schema.events import NEVER
from freshrank.schema.examples import Step
from tests.driver import small_settings
from tests.faulty_ranker import NAME, Faulty
from tests.sharing import joined, led_by
from tests.simulated_log import KINDS, simulated_log, with_actions

ROWS = 3000
ITEMS = {f"i{n}": {"topic": f"t{n % 7}", "price": n} for n in range(60)}
FTRL = {"model": "ftrl", "learned_retrieval": False}


def settings_of(**given):
    usual = {"model": "wide-deep", "feedback": KINDS, "window": Duration(20_000)}
    return small_settings(**usual | given)


@pytest.fixture(scope="module")
def feed(tmp_path_factory):
    """The catalogue, and the examples in thirds. The feedback of the last 200 rows is late."""
    folder, log = tmp_path_factory.mktemp("sharing"), with_actions(simulated_log(ROWS))
    shown = log.with_columns(type=pl.lit("impression"), id=pl.int_range(ROWS))
    delay = pl.when(pl.col("id") < ROWS - 200).then(10_000).otherwise(30_000)
    feedback = [
        shown.filter(pl.col(kind) > 0).select(
            "user", "item", pl.col("ts") + delay, type=pl.lit(kind), impression="id"
        )
        for kind in ("click", "dislike", "like")
    ]
    events = [shown.drop("click", "dislike", *KINDS), *feedback]
    pl.concat(events, how="diagonal").write_csv(folder / "log.csv")
    settings = settings_of(**FTRL)
    files = read_log(folder / "log.csv", settings), ITEMS, {}
    catalogue, examples = joined(settings, files, folder / "users")
    assert (examples.steps["kind"] == Step.CORRECTED).any()
    third = -(-len(examples.steps) // 3)
    return catalogue, [examples.between(at * third, (at + 1) * third) for at in range(3)]


def learn(trainer, *parts):
    for part in parts:
        trainer.learn(part._replace(steps=part.steps.copy()))


def finish(trainer):
    while trainer.wait(NEVER):
        pass
    trainer.flush()


@pytest.fixture(scope="module")
def alone(feed):
    trainer = Trainer(settings_of(), feed[0])
    for part in feed[1]:
        learn(trainer, part)
        trainer.flush()
    finish(trainer)
    assert trainer.tally.learned.impressions == ROWS
    return trainer


@pytest.fixture(scope="module")
def three(feed):
    leader = Leader(settings_of(), feed[0])
    with led_by(leader, 3, feed[0]) as followers:
        # The trainer of UniRec gives up its partitions, and later gets some again.
        deals = [4, 4, 0], [2, 3, 3], [3, 3, 2]
        for number, (part, counts) in enumerate(zip(feed[1], deals, strict=True), 1):
            learn(leader, part)
            leader.deal_anew(Shares(counts, number))
        finish(leader)
    return leader, followers


def bytes_of(own):
    return {name: raw.tobytes() for name, raw in tables.snapshot(own).items()}


def counts_of(trainer):
    tally = trainer.tally
    return tally.learned, tally.skipped, tally.experiments.totals, len(trainer.open)


def test_three_count_exactly_as_one_and_predict_about_as_well(alone, three):
    leader, _ = three
    assert counts_of(leader) == counts_of(alone)
    assert bytes_of(leader.guard.tables()) == bytes_of(alone.guard.tables())
    losses = [one.tally.summed_log_loss / ROWS for one in (leader, alone)]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    assert not leader.bundle.dropped_updates()


def test_all_end_with_the_same_bytes(three):
    def shared(trainer):
        own = trainer._shared_tables(When.EACH_ROUND, When.ALL_REDUCED, When.EACH_BATCH)
        rows = {name: table.read(np.arange(len(table.dirty))) for name, table in own.items()}
        return {name: values.tobytes() for name, values in rows.items()}

    leader, followers = three
    assert len(expected := shared(leader)) > 40
    for follower in followers:
        assert [name for name, raw in shared(follower).items() if raw != expected[name]] == []


def test_counts_and_clicks_reach_the_tables_from_all_trainers(alone, three):
    own, expected = three[0].bundle.tables(), alone.bundle.tables()
    most_seen = [one["model.counters"].values["seen"].max() for one in (own, expected)]
    assert most_seen[0] == most_seen[1] > 0.9 * ROWS  # the bias
    assert own["unirec.learned"].values[0] == expected["items.totals"].values["clicks"][0]


def unirec_of(trainer):
    own = trainer.bundle.unirec.tables()
    return {name: one.read(np.arange(len(one.dirty))).tobytes() for name, one in own.items()}


def test_unirec_is_the_very_model_of_one_trainer(alone, three):
    assert unirec_of(three[0]) == unirec_of(alone)


def test_with_unirec_apart_two_learn_just_what_one_does_while_items_lose_their_slots(feed):
    catalogue, parts = feed
    given = {"model": "ftrl", "max_items": 64, "lists": {"max_age": "1d"}, "unirec_apart": True}
    one, two = (Leader(settings_of(**given), catalogue) for _ in range(2))
    with led_by(two, 2, catalogue):
        for number, part in enumerate(parts):
            steps = part.steps.copy()
            steps["item"] ^= number  # other items in each part
            names = {key ^ number: name for key, name in part.item_names.items()}
            for leader in one, two:
                learn(leader, part._replace(steps=steps, item_names=names))
    one.flush()
    assert unirec_of(two) == unirec_of(one)
    assert bytes_of(two.bundle.model.tables()) == bytes_of(one.bundle.model.tables())


def test_each_users_and_items_chain_has_the_labels_of_all_trainers(alone, three):
    def chains(trainer):
        own = trainer.bundle.model.tables()
        rows, ends, ring = (own[f"factors.{name}"].values for name in ("rows", "chains", "labels"))
        found = Counter()
        for row in np.flatnonzero(rows["labels"]):
            side, number = SIDES[int(rows["key"][row] > 0)], ends["latest"][row]
            while number:
                label = ring[number]
                assert label["rows"][side] == row
                keys = rows["key"][label["rows"]]
                if (label["checks"] == keys >> 32 & 0x7FFF).all():
                    found[side, *keys, label["clicked"]] += 1
                number = number - label["back"][side] if label["back"][side] else 0
        return found

    # Two new keys may take one row in one round, and then one of them loses its first labels.
    found, expected = chains(three[0]), chains(alone)
    assert found <= expected and found.total() > 0.995 * expected.total() > 1.8 * ROWS


def test_a_checkpoint_is_one_cut_from_which_any_number_go_on(feed, alone, tmp_path):
    catalogue, parts = feed
    settings, path = settings_of(**FTRL), str(tmp_path / "checkpoint")
    first, second = (Leader(settings, catalogue) for _ in range(2))
    with led_by(first, 3, catalogue) as followers:
        learn(first, parts[0])
        checksum, serials = checkpoint.save(first, path), first.open.serials()
        owners = [set(first._shares.owners_of(one.open.serials()).tolist()) for one in followers]
        assert sorted(owners, key=min) == [{1}, {2}]
    checkpoint.restore(second, path, checksum)
    assert sorted(second.open.serials()) == sorted(serials) == sorted(first.open.serials())
    with led_by(second, 2, catalogue):
        learn(second, parts[1])
    learn(second, parts[2])
    finish(second)
    assert counts_of(second) == counts_of(alone)


@pytest.mark.parametrize(("change", "within"), [({"alpha": 0.02}, 0.002), ({"max_n": 20}, 0.01)])
def test_new_learning_rates_are_taken_on_once(feed, tmp_path, change, within):
    (catalogue, parts), path = feed, str(tmp_path / "checkpoint")
    before = Trainer(settings_of(**FTRL), catalogue)
    learn(before, *parts[:2])
    checksum, losses = checkpoint.save(before, path), []
    for trainers in (1, 3):
        leader = Leader(settings_of(**FTRL, wide=change | {"rows": 1 << 15}), catalogue)
        checkpoint.restore(leader, path, checksum)
        with led_by(leader, trainers, catalogue):
            learn(leader, parts[2])
        assert not leader.bundle.dropped_updates()
        losses.append(leader.tally.summed_log_loss / leader.tally.predictions)
    assert losses[1] == pytest.approx(losses[0], abs=within)


def test_an_arm_that_fails_in_a_follower_fails_for_all_and_stops_nothing(feed, alone, monkeypatch):
    catalogue, parts = feed
    leader = Leader(settings_of(**FTRL, arms={"b": {"model": NAME}}), catalogue)
    forward, leading = Faulty.forward, threading.current_thread()
    with led_by(leader, 2, catalogue):
        learn(leader, parts[0])
        assert leader.roster.ranker("b").learned == leader.tally.learned.impressions > 0
        monkeypatch.setattr(
            Faulty,
            "forward",
            lambda *given: forward(*given) if threading.current_thread() is leading else 1 / 0,
        )
        learn(leader, *parts[1:])
        finish(leader)
    assert "ZeroDivisionError" in leader.roster.ranker("b").failure
    assert leader.tally.learned == alone.tally.learned


def test_a_leader_that_has_lost_a_follower_neither_learns_nor_saves(feed, tmp_path):
    (catalogue, parts), answers = feed, iter([True, False])
    leader = Leader(settings_of(**FTRL), catalogue)
    with pytest.raises(TrainerLostError), led_by(leader, 2, catalogue, lambda: next(answers)):
        learn(leader, *parts)
    with pytest.raises(TrainerLostError):
        checkpoint.save(leader, str(tmp_path / "checkpoint"))


def test_a_follower_that_is_frozen_counts_as_lost(feed):
    (catalogue, parts), thawed, answers = feed, threading.Event(), iter([True])
    leader = Leader(settings_of(**FTRL), catalogue)
    with (
        pytest.raises(TrainerLostError, match="Timed out"),
        led_by(leader, 2, catalogue, lambda: next(answers, False) or thawed.wait()),
    ):
        learn(leader, parts[0])
        leader._group._timeout = leader._group._inner._timeout = timedelta(seconds=0.2)
        try:
            learn(leader, parts[1])
        finally:
            thawed.set()


def test_a_follower_reads_new_items_once_its_task_has_come_and_not_before_it_waits(feed):
    (catalogue, parts), listed, found = feed, [], []
    leader = Leader(settings_of(**FTRL), catalogue)
    with led_by(leader, 2, catalogue, lambda: found.append(len(listed)) or True):
        for part in parts:
            listed.append(part)
            learn(leader, part)
        assert found == [1, 2, 3]


def test_a_large_minibatch_makes_no_round_longer(feed, monkeypatch):
    (catalogue, parts), labels, take = feed, [], Trainer._take

    def noting(trainer, examples, released):
        labels.append(np.count_nonzero(released.steps["kind"] == Step.CLOSED))
        return take(trainer, examples, released)

    deep = {"minibatch": 4096, "embedding_rows": 1 << 10, "counter_rows": 1 << 15}
    leader = Leader(settings_of(learned_retrieval=False, deep=deep), catalogue)
    monkeypatch.setattr(Trainer, "_take", noting)
    with led_by(leader, 2, catalogue):
        learn(leader, *parts[:2])
    assert sum(labels) > ROWS / 2 and max(labels) <= 256


def test_an_erased_users_open_impressions_go_unlearned_from_any_trainer(feed):
    (catalogue, parts), leader = feed, Leader(settings_of(**FTRL), feed[0])
    steps = parts[1].steps.copy()
    erased = np.flatnonzero((steps["kind"] == Step.CLOSED) & (steps["user"] % 3 == 0))
    steps["kind"][erased] = Step.FORGOTTEN
    one, parts = Trainer(settings_of(**FTRL), catalogue), [parts[0], parts[1]._replace(steps=steps)]
    learn(one, *parts)
    with led_by(leader, 3, catalogue):
        learn(leader, *parts)
    assert counts_of(leader) == counts_of(one) and leader.tally.skipped["forgotten"] > 100


def test_each_trainer_samples_by_the_rate_of_the_whole_feed(three):
    leader, followers = three
    rows = [
        one.bundle.tables()["model.slate_sample"].values["rows"] for one in (leader, *followers)
    ]
    assert np.concatenate(rows) == pytest.approx([ROWS] * 3, rel=0.4)


@pytest.mark.parametrize(("arms", "expected"), [({}, 0.2), ({"b": {"model": "ftrl"}}, 1)])
def test_rounds_grow_only_if_every_ranker_samples(feed, monkeypatch, arms, expected):
    for name in ("YOUNG_ROWS", "BUSY_FACTOR"):
        monkeypatch.setattr(slate_sample, name, 0)
    shares, starts_of = [], leading.round_starts
    monkeypatch.setattr(leading, "round_starts", lambda *a: shares.append(a[-1]) or starts_of(*a))
    deep = {"rows_per_second": 1, "embedding_rows": 1 << 10, "counter_rows": 1 << 15}
    leader = Leader(settings_of(learned_retrieval=False, deep=deep, arms=arms), feed[0])
    with led_by(leader, 2, feed[0]):
        learn(leader, *feed[1])
    assert shares[0] == 1 and shares[-1] == pytest.approx(expected, abs=0.1)


def test_trainers_with_other_model_settings_have_other_terms(feed):
    changes = [{}, {"window": "5s"}, {"wide": {"alpha": 0.3, "rows": 1 << 15}}, {"max_items": 512}]
    changes += [{"feedback": {}}, {"arms": {"b": {"dislike_weight": 3}}}]
    terms = [Leader(settings_of(**FTRL | own), feed[0]).terms() for own in changes]
    assert terms[0] == terms[1] and len(set(terms)) == len(terms) - 1


def listening():
    """The addresses on which this process listens."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(str(link.readlink()))
    tcp = (path.read_text().splitlines()[1:] for path in Path("/proc/self/net").glob("tcp*"))
    lines = [line.split() for table in tcp for line in table]
    return {one[1] for one in lines if one[3] == "0A" and f"socket:[{one[9]}]" in own}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_trainers_listen_on_loopback_alone(feed):
    leader, before = Leader(settings_of(**FTRL), feed[0]), listening()
    with led_by(leader, 2, feed[0]):
        hosts = [bytes.fromhex(one.partition(":")[0])[::-1] for one in listening() - before]
    assert len(hosts) == 5  # the store, and two Gloo groups in each
    assert {str(ipaddress.ip_address(host)) for host in hosts} == {settings_of().trainer_host}
    assert settings_of().trainer_host == "127.0.0.1"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "", "trainer:9000", "http://trainer"])
def test_a_host_at_which_nobody_could_be_reached_is_refused(host):
    with pytest.raises(FreshrankError, match="trainer_host"):
        settings_of(trainer_host=host)
