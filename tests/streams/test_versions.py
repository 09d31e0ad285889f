"""What versions carry, from a trainer to a worker's replica. All events are simulated."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.versions import Link, feed_of
from freshrank.config import load_settings
from freshrank.kernels import tables
from freshrank.streams.topics.versions import CHUNK_BYTES, Version, VersionReader, encode_version
from tests.driver import small_settings

START_S, SECONDS = 170, 30  # by the first, the model is no longer young
NETWORKS = "model.network.", "model.embeddings.", "model.whitening.", "unirec."


@pytest.fixture(scope="module")
def feed():
    return feed_of(10, START_S + SECONDS)


def differing(link):
    """The served tables in which the worker does not have the trainer's rows."""
    own, theirs = (tables.snapshot(x.bundle.served_tables()) for x in (link.trainer, link.replica))
    return {name for name in own if not np.array_equal(own[name], theirs[name])}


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


def test_the_bytes_of_a_quiet_feed_stay_in_proportion_to_its_input(feed):
    link = Link(load_settings(), feed, START_S)
    sent = list(filter(None, link.play(feed.seconds[START_S:], 1)))
    assert len(sent) == SECONDS
    assert sum(size for _, size in sent) / SECONDS < 160 * feed.input_bytes_per_s
    assert not differing(link)


def test_networks_wait_only_while_the_model_passes_without_them(feed):
    link = Link(small_settings(model="wide-deep"), feed, START_S)
    link.trainer.learn(feed.seconds[START_S])
    version, _ = link.publish()
    behind = differing(link)
    assert version.interim
    assert "model.network.weights.values" in behind
    assert all(name.startswith(NETWORKS) for name in behind)
    # Slots have changed hands, and none has its last item's vector.
    slots = version.rows["items.names.rows"].astype(np.int64)
    own, theirs = (x.bundle.tables()["unirec.vectors"] for x in (link.trainer, link.replica))
    assert len(slots)
    np.testing.assert_array_equal(own.read(slots), theirs.read(slots))

    ruined = tables.snapshot(link.gates.control.copy())
    ruined["model.network.weights.values"].view(np.float32)[:] = 1
    link.gates.control.serve(ruined, whole=True)
    link.trainer.learn(feed.seconds[START_S + 1])
    version, _ = link.publish()
    assert not version.interim
    assert not differing(link)
