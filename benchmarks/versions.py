"""The bytes on `models` for a quiet feed, and the served model's log-loss.

    python -m benchmarks.versions [feed] [kuairand] [movielens] [--slates 10] [--tables]

`feed` is simulated, with slates of ten, 5% clicks, 2,000 users and 5,000 items. A real log, from
FRESHRANK_DATA, keeps its own times, and as many impressions count as a second. A trainer with the
default settings learns the first minutes, and then makes a version each second, as it would for
Kafka, with a checkpoint's turn every 30 s. A worker's replica loads each, and predicts the next
second's impressions, as does the trainer. Bytes are the records' keys and values, and include the
most that the snapshots which trim the topic can add.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec
import numpy as np
import polars as pl

from benchmarks.cluster import messages_of
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic
from freshrank import Learner
from freshrank.config import Settings, load_settings
from freshrank.core.training.gates import Gates
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import take
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.topics.versions import Version, encode_version
from freshrank.streams.trainer import versioning

SLATE = 10


class Feed(NamedTuple):
    seconds: list[Examples]
    catalogue: Catalogue
    input_bytes_per_s: float
    clicked: np.ndarray  # the serials of those impressions


def feed_of(slates_per_s: int, seconds: int) -> Feed:
    per_s = SLATE * slates_per_s
    traffic = Traffic(per_s * seconds, 2000, 5000, per_s, 0.05, 0.002, slate=SLATE)
    return _joined(traffic.log, seconds, items=traffic.items, users=traffic.users)


def real_feed(name: str, slates_per_s: int, seconds: int) -> Feed:
    folder = Path(os.environ["FRESHRANK_DATA"], name)
    log = pl.read_csv(min(folder.glob("log.csv*")), n_rows=SLATE * slates_per_s * seconds)
    sides = {side: folder / f"{side}.csv" for side in ("items", "users")}
    return _joined(log, seconds, **{side: path for side, path in sides.items() if path.exists()})


def _joined(log: pl.DataFrame, seconds: int, **sides: pl.DataFrame | Path) -> Feed:
    with Learner(model="ftrl", learned_retrieval=False) as learner:
        trainer, catalogue = learner.shell.trainer, learner.shell.catalogue
        with patch.object(trainer, "learn", wraps=trainer.learn) as learn:
            learner.learn(log, **sides)
    examples = Examples.merged([call.args[0] for call in learn.call_args_list])
    steps = examples.steps
    shown = np.flatnonzero(steps["kind"] == Step.SHOWN)
    edges = [part[0] for part in np.array_split(shown, seconds)] + [shown[-1] + 1]
    if "context.tab" not in log.columns:  # which the messages have
        log = log.with_columns(pl.lit(None).alias("context.tab"))
    size = messages_of(log).select(pl.col("key", "value").str.len_bytes().sum())
    return Feed(
        list(map(examples.between, edges, edges[1:])),
        catalogue,
        sum(size.row(0)) / seconds,
        steps["serial"][(steps["kind"] == Step.CLOSED) & (steps["labels"][:, 0] > 0)],
    )


class Link:
    """A trainer that has learned the start of a feed, and a replica that follows its versions."""

    def __init__(self, settings: Settings, feed: Feed, start_s: int) -> None:
        self.trainer, self.replica = Trainer(settings, feed.catalogue), Replica(settings)
        self.gates = Gates(self.trainer)
        self._report = TrainerReport(0, 0, self.trainer.bundle.fingerprint)
        self.versions = versioning.VersionMaker(self.trainer, self.gates)
        self.trainer.learn(Examples.merged(feed.seconds[:start_s]))
        self.publish(whole=True)

    def publish(self, *, whole: bool = False, save: bool = False) -> tuple[Version, int] | None:
        """The version and its bytes, unless the gate holds it."""
        trainer, report = self.trainer, self._report
        versioning.prepare(trainer, self.gates, report, None)
        version = self.versions.next(report.lineup, whole=whole, interim=not save)
        if version is None:
            return None
        if not version.interim:
            report.lineup = version.lineup
            report.tally = trainer.tally
            report.measured = trainer.measuring.figures(trainer.tally.experiments)
            version = version._replace(report=msgspec.msgpack.encode(report))
        chunks = encode_version(version)
        self.replica.read(SimpleNamespace(topic="models", value=chunk) for chunk in chunks)
        return version, sum(map(len, chunks))

    def play(self, seconds: list[Examples]) -> Iterator[tuple[Version, int] | None]:
        """Yield once a second, before that second is learned."""
        settings, sent = self.trainer.bundle.settings, None
        for second, examples in enumerate(seconds, 1):
            yield sent
            self.trainer.learn(examples)
            if second % settings.flush_interval.seconds == 0:
                self.trainer.flush()
            save = second % settings.checkpoint_interval.seconds == 0
            sent = self.publish(save=save)
        yield sent


def measure(feed: Feed, start_s: int, seconds: int, *, by_table: bool) -> list[str]:
    link, played = Link(load_settings(), feed, start_s), feed.seconds[start_s:][:seconds]
    total, versions, tables, predicted = 0, 0, Counter[str](), []
    for sent, examples in zip(link.play(played), [*played, None], strict=True):
        if sent:
            total, versions = total + sent[1], versions + 1
            tables.update(_bytes_by_table(sent[0]) if by_table else {})
        if examples is not None:
            predicted.append(predictions(link, examples, feed))
    if by_table:
        tables["(headers and reports)"] = total - tables.total()
        rows = [[name, f"{size / seconds / 1000:,.1f}"] for name, size in tables.most_common(14)]
        print_rows(["Table, without snapshots", "KB a second"], rows)
    clicked, *chances = np.concatenate(predicted, axis=1)
    served, own = -np.log(np.where(clicked, chances, 1 - np.array(chances)))
    per_s = total / seconds * (1 + 1 / versioning.DELTAS_PER_SNAPSHOT)
    return [
        f"{feed.input_bytes_per_s / 1000:.1f}, {per_s / 1000:,.1f}",
        f"{per_s / feed.input_bytes_per_s:.1f}",
        f"{len(played) - versions}",
        f"{own.mean():.4f}",
        f"{np.mean(served - own):+.4f} ± {np.std(served - own) / np.sqrt(len(own)):.4f}",
        f"{chances[0].mean() / chances[1].mean():.3f}",
        ", ".join(f"{share:.2f}" for share in _shared_neighbours(link)),
    ]


def _shared_neighbours(link: Link, count: int = 20) -> list[float]:
    """For the 200 most clicked items: how many of the trainer's nearest the replica has too, by
    UniRec's vectors and by co-clicks."""
    items = link.trainer.bundle.items
    live = np.flatnonzero(items.table.dirty)
    top, found = np.argsort(-items.frequencies(live))[:200], []
    for bundle in link.trainer.bundle, link.replica.bundle:
        vectors = bundle.tables()["unirec.vectors"].read(live)
        nearest = np.argsort(-vectors[top] @ vectors.T, axis=1)[:, :count] + 1
        found.append((nearest, bundle.items.neighbours.gather(live[top][:, None], count)[0]))
    return [
        float((own[:, :, None] == theirs[:, None]).any(2)[own != 0].mean())
        for own, theirs in zip(*found, strict=True)
    ]


def _bytes_by_table(version: Version) -> dict[str, int]:
    def size(*names: str) -> int:
        rows = {name: version.rows[name] for name in names}
        return sum(map(len, encode_version(Version(1, 0, {}, rows))))

    names = (name.removesuffix(".rows") for name in version.rows if name.endswith(".rows"))
    return {name: size(f"{name}.rows", f"{name}.values") - size() for name in names}


def predictions(link: Link, examples: Examples, feed: Feed) -> np.ndarray:
    """[3, impressions]: the labels, and the replica's and the trainer's chances of a click."""
    shown = take(examples.steps, np.flatnonzero(examples.steps["kind"] == Step.SHOWN))
    if not len(shown):
        return np.zeros((3, 0))
    batch = link.trainer._rows(examples, shown, np.zeros(len(shown), np.int8), []).batch
    chances = (one.bundle.model.predict(batch).p_click for one in (link.replica, link.trainer))
    return np.array([np.isin(shown["serial"], feed.clicked), *chances])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=["feed"])
    parser.add_argument("--slates", type=int, default=10, help="a second")
    parser.add_argument("--start", type=int, default=600, help="seconds that are learned first")
    parser.add_argument("--seconds", type=int, default=360, help="that are measured")
    parser.add_argument("--tables", action="store_true", help="also give the largest ones' bytes")
    given, rows = parser.parse_args(), []
    size = given.slates, given.start + given.seconds + 90  # until the last windows have closed
    for name in given.logs:
        feed = feed_of(*size) if name == "feed" else real_feed(name, *size)
        rows.append([name, *measure(feed, given.start, given.seconds, by_table=given.tables)])
    header = ["", "KB a second: input, models", "Times the input", "Held", "Trainer's log-loss"]
    served = ["Served, less that", "Mean p, over the trainer's", "Same neighbours"]
    print_rows([*header, *served], rows)


if __name__ == "__main__":
    main()
