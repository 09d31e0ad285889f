"""Stores what a small deployment wrote, from simulated events: `python -m tests.formats.sample`.

Run it once for each new format version. The samples of released versions never change.
"""

import gzip
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from freshrank.config import load_settings
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training.progress import Learned
from freshrank.localkafka.broker import Broker, free_port
from freshrank.schema.formats import MODELS
from freshrank.state import deltas
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.store import Store
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.replica import Replica
from tests.deployment import Deployment
from tests.simulated_log import simulated_log, totals

SAMPLES = Path(__file__).parent
LOG = simulated_log(200, users=8, items=30)
SETTINGS = {
    "model": "dfn",
    "learned_retrieval": True,
    "feedback": {"like": {}, "watch_ms": {"value": True}},
    "window": "3s",
    "explore_share": 0,
    "max_items": 256,
    "wide": {"rows": 512},
    "deep": {"counter_rows": 512, "embedding_rows": 64, "layers": [8]},
    "unirec": {"size": 8, "time_size": 4},
}


class Sample(msgspec.Struct):
    settings: dict
    topics: dict[str, list[tuple[bytes | None, bytes | None]]]
    checkpoint: bytes
    ranking: bytes  # that this state gave when it was stored


def load(path):
    return msgspec.msgpack.decode(gzip.decompress(path.read_bytes()), type=Sample)


def restore_users(store, sample):
    deltas.copy(store, sample.topics["changelog"], {})
    assert not deltas.fold(store)


def record(deployment):
    given = SETTINGS | {"checkpoint_interval": "1h", "publish_interval": "5s"}
    deployment.common = {"kafka": deployment.settings.kafka} | {
        name: msgspec.json.encode(value).decode() if isinstance(value, dict) else value
        for name, value in given.items()
    }
    deployment.send(LOG)
    clicked = LOG.filter(click=1).unique(["user", "item"], keep="first", maintain_order=True)
    for user, item, ts in clicked.select("user", "item", "ts").iter_rows():
        deployment.client.action(user, item, "like", ts=ts + 1)
        deployment.client.action(user, item, "watch_ms", value=ts % 9000 + 1, ts=ts + 1)
    deployment.start()
    actions = dict.fromkeys(SETTINGS["feedback"], clicked.height)
    deployment.wait_until(Learned(*totals(LOG), actions))
    deployment.stop()

    last = LOG["ts"].max() + 1000
    deployment.client.dislike("u0", "unseen", ts=last)
    deployment.start(role="worker")
    published = deployment.wait_for_list("u0", as_of=last)
    deployment.wait_for(lambda: not deployment.status().lag)
    deployment.stop()

    settings, topics = deployment.settings, deployment.topics
    stored = {
        name: [(one.key, one.value) for one in read(settings, getattr(topics, name))]
        for name in ("changelog", "examples", "models")
    }
    control = read_control(settings)
    checkpoint = Path(control.trainer.checkpoints[-1].url).read_bytes()
    latest = {one.key: one.value for one in read(settings, topics.control)}
    folder = str(deployment.folder).encode()  # blanked at the same length, to keep the encoding
    stored["control"] = list(latest.items())
    for name in "control", "models":
        stored[name] = [(k, v.replace(folder, b"/" * len(folder))) for k, v in stored[name]]
    sample = Sample(SETTINGS, stored, checkpoint, b"")
    # A worker's list is for a serving time some seconds past the clock, which is not stored.
    # That is enough to move a repeat into another bucket of time since it was shown.
    rankings = rankings_at(sample, deployment.folder / "users", range(last, last + 120_000, 500))
    wanted, *found = ({one.item: one.score for one in own.items} for own in (published, *rankings))
    assert pytest.approx(wanted, abs=0.001) in found
    sample.ranking = msgspec.json.encode(rankings[0])
    return sample


def rankings_at(sample, folder, times_ms):
    with closing(Store(folder)) as store:
        restore_users(store, sample)
        settings = load_settings(**sample.settings)
        partition = Partition(store, settings)
        features = [partition.serving_features(["u0"], now_ms=now_ms) for now_ms in times_ms]
    replica = Replica(settings)
    replica.read(SimpleNamespace(topic="models", value=v) for _, v in sample.topics["models"])
    scorer = Scorer(settings, replica.bundle, Catalogue(1))
    return [scorer.rank(["u0"], serving)[0] for serving in features]


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(Path(scratch) / "kafka", free_port()) as broker,
        closing(Deployment(broker.address, "", Path(scratch), partitions=1)) as deployment,
    ):
        content = gzip.compress(msgspec.msgpack.encode(record(deployment)), mtime=0)
    (SAMPLES / f"format-{MODELS.version}.msgpack.gz").write_bytes(content)


if __name__ == "__main__":
    main()
