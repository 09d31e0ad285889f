"""What versions carry, from a trainer to a worker's replica. All events are simulated."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.versions import Link, feed_of, predictions
from freshrank.config import load_settings
from freshrank.core.training.staleness import rounded, stale_rows, staleness_of
from freshrank.kernels import tables
from freshrank.models.features.counters import Counters
from freshrank.models.features.quantiles import Quantiles
from freshrank.models.linear.blocks import blocks_of
from freshrank.models.protocol import served
from freshrank.schema.examples import Examples
from freshrank.schema.heads import BUILT_IN
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.versions import CHUNK_BYTES, Version, VersionReader, encode_version
from freshrank.streams.trainer.versioning import MOST_WAITS, YOUNG
from tests.driver import small_settings
from tests.models.test_quantiles import buckets, numbers

START_S, SECONDS = 170, 30  # by the first, the model is no longer young
SMALL = small_settings(
    model="wide-deep",
    wide={"rows": 1 << 19},
    deep={"embedding_rows": 1 << 14, "counter_rows": 1 << 19},
)


@pytest.fixture(scope="module")
def feed():
    return feed_of(10, START_S + SECONDS)


def rows_of(own):
    return {name: raw.tobytes() for name, raw in tables.snapshot(own).items()}


def differing(link):
    """The served tables in which the worker does not have the trainer's rows."""
    own, theirs = (rows_of(x.bundle.served_tables()) for x in (link.trainer, link.replica))
    return {name.rpartition(".")[0] for name in own if own[name] != theirs[name]}


def received(*versions):
    chunks = [raw for version in versions for raw in encode_version(version)]
    return list(VersionReader().read(SimpleNamespace(topic="models", value=raw) for raw in chunks))


def test_rows_come_back_as_they_were_in_any_order_and_size():
    random = np.random.default_rng(0)
    rows = {
        "a.rows": np.array([7, 2**31 - 1, 0, 3], np.int32),
        "a.values": random.integers(256, size=2 * CHUNK_BYTES, dtype=np.uint8),
        "b.rows.rows": np.zeros(0, np.int32),
        "b.rows.values": np.zeros(0, np.uint8),
    }
    chunks = encode_version(Version(1, None, {}, rows))
    (version,) = VersionReader().read(SimpleNamespace(topic="models", value=raw) for raw in chunks)
    assert len(chunks) == 3
    assert version.rows.keys() == rows.keys()
    for name, sent in rows.items():
        np.testing.assert_array_equal(version.rows[name], sent, strict=True)


@pytest.mark.parametrize(("rows", "size"), [(1, 4000), (1, 1001), (50, 36 * 50), (7, 300), (2, 8)])
def test_a_delta_comes_back_as_it_was_but_for_its_empty_tables(rows, size):
    values = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    sent = {"a.rows": np.arange(rows, dtype=np.int32), "a.values": values}
    empty = {"b.rows": np.zeros(0, np.int32), "b.values": np.zeros(0, np.uint8)}
    own = {"model": "ftrl"}
    _, delta = received(Version(1, None, own, {}), Version(2, 1, own, sent | empty))
    assert delta.fingerprint == own
    np.testing.assert_equal(delta.rows, sent)


def test_rounding_keeps_integers_and_what_is_not_finite():
    values = np.array(
        [(2**31 - 1, [1 + 3 / 512, np.nan, -np.inf, 0])], [("i", "i4"), ("f", "f4", 4)]
    )
    np.testing.assert_equal(rounded(values, 8)["f"], [[1 + 1 / 128, np.nan, -np.inf, 0]])
    assert values["i"] == 2**31 - 1


def test_a_quiet_feed_sends_few_rows_and_is_served_nearly_as_trained(feed):
    link = Link(load_settings(), feed, START_S)
    sent = list(filter(None, link.play(feed.seconds[START_S:])))
    assert [version.interim for version, _ in sent] == [True] * (SECONDS - 1) + [False]
    # The model is young, so its rows move faster than they will.
    assert sum(size for _, size in sent) / SECONDS < 12 * feed.input_bytes_per_s
    _, theirs, own = predictions(link, Examples.merged(feed.seconds[-3:]), feed)
    divergence = own * np.log(own / theirs) + (1 - own) * np.log((1 - own) / (1 - theirs))
    assert 0 < divergence.mean() < 0.001

    # A worker that starts from a later snapshot has the same ranker as one that has followed.
    newcomer = Replica(load_settings())
    chunks = encode_version(link.versions.whole())
    newcomer.read(SimpleNamespace(topic="models", value=raw) for raw in chunks)
    assert rows_of(served_of(newcomer)) == rows_of(served_of(link.replica))


def served_of(replica):
    return served(replica.bundle.model.tables())


def test_a_young_model_is_served_exactly(feed):
    link = Link(SMALL, feed, 80)
    assert not any(sent[0].interim for sent in link.play(feed.seconds[80:83]) if sent)
    assert not differing(link)


def test_so_is_a_young_arm_beside_an_old_control(feed):
    arms = {"b": {"wide": {"alpha": 0.05}, "share": 0.5}}
    link = Link(small_settings(model="ftrl", learned_retrieval=False, arms=arms), feed, START_S)
    for learned in YOUNG, YOUNG - 1:
        link.trainer.roster.ranker("b").learned = learned
        assert link.publish()[0].interim == (learned == YOUNG)


@pytest.mark.parametrize(
    ("field", "most_sent"),
    [
        pytest.param(lambda at, _: at, 30, id="a time that keeps rising"),
        pytest.param(lambda at, draws: draws < 0.5 + at / 1e6, 12, id="two values"),
        pytest.param(lambda _, draws: draws, 12, id="a steady price"),
    ],
)
def test_workers_put_most_numbers_in_the_trainers_quantile(field, most_sent):
    own, theirs, rule = Quantiles(), Quantiles(), staleness_of("model.quantiles", {})
    values = field(np.arange(90_000), np.random.default_rng(0).random(90_000)).astype(float)
    sent, misplaced = [], []
    for part in np.split(values, 180):
        own.observe(numbers(part))
        rows = stale_rows(rule, own.table, theirs.table, np.flatnonzero(own.table.dirty))
        theirs.table.write(rows, own.table.read(rows))
        sent.append(len(rows))
        shown = values[: 500 * len(sent) : len(sent)]
        misplaced.append(np.mean(buckets(own, shown) != buckets(theirs, shown)))
    assert sum(sent[90:]) <= most_sent and np.mean(misplaced[90:]) < 0.12


def test_small_changes_add_up_until_the_row_is_sent(feed):
    link = Link(SMALL, feed, START_S)
    table = link.trainer.bundle.tables()["model.embeddings.vectors"]
    row, counts = np.arange(1), []  # which stands for nothing, and so is blank in both
    for _ in range(8):
        table.values[0, 0] += 0.004
        table.dirty[0] = tables.CHANGED
        counts.append(len(link.publish()[0].rows["model.embeddings.vectors.rows"]))
    assert counts == [0, 0, 0, 1] * 2
    theirs = link.replica.bundle.tables()["model.embeddings.vectors"]
    np.testing.assert_allclose(theirs.read(row), table.read(row), rtol=0.004)


def test_a_counter_that_has_moved_within_its_bucket_is_sent_with_its_former_slot():
    own, theirs = (Counters(8, blocks_of(BUILT_IN)[0]) for _ in range(2))
    theirs.table.values[["check", "seen"]][4] = 64, 1
    own.table.values[["check", "seen"]][4:7] = [(96, 1), (128, 1), (64, 50)]
    rule = staleness_of("model.counters", tables.prefixed("model", own.tables()))
    assert stale_rows(rule, own.table, theirs.table, np.arange(4, 7)).tolist() == [4, 6]
    assert stale_rows(rule, own.table, theirs.table, np.arange(4, 6)).tolist() == []


def test_networks_wait_only_a_while_and_only_if_the_model_passes_without_them(feed):
    link = Link(SMALL, feed, START_S)
    link.trainer.learn(feed.seconds[START_S])
    link.trainer.flush()
    version, _ = link.publish()
    assert version.interim
    assert "model.network.weights" in differing(link)
    # Slots have changed hands, and none has its last item's vector.
    slots = version.rows["items.names.rows"].astype(np.int64)
    own, theirs = (x.bundle.tables()["unirec.vectors"] for x in (link.trainer, link.replica))
    assert len(slots)
    np.testing.assert_allclose(theirs.read(slots), own.read(slots), rtol=0.04)

    have_networks = [
        "model.network.weights.rows" in link.publish(save=True)[0].rows for _ in range(MOST_WAITS)
    ]
    assert have_networks == [False] * (MOST_WAITS - 1) + [True]

    ruined = tables.snapshot(link.gates.control.copy())
    ruined["model.network.weights.values"].view(np.float32)[:] = 1
    link.gates.control.serve(ruined, whole=True)
    link.trainer.learn(feed.seconds[START_S + 1])
    link.trainer.flush()
    version, _ = link.publish()
    assert not version.interim
    assert "model.network.weights" not in differing(link)


def test_the_gates_copy_predicts_as_a_worker_does_once_it_is_unpacked(feed):
    link = Link(SMALL, feed, START_S)
    copy, batch = link.gates.control._served, link.trainer.recent.shown.batch
    for second in START_S, START_S + 1:
        link.trainer.learn(feed.seconds[second])
        link.publish()
        np.testing.assert_equal(copy.predict(batch), link.replica.bundle.model.predict(batch))
