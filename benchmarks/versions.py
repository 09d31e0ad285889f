"""The bytes on `models` for a quiet, simulated feed, and the served model's log-loss.

    python -m benchmarks.versions [--slates 10] [--every 1 10 30] [--tables]

The feed has slates of ten, 5% clicks, 2,000 users and 5,000 items. A trainer with the default
settings learns its first minutes, and then makes a version `--every` so many seconds, as it would
for Kafka, with a checkpoint's turn every 30 s. A worker's replica loads each, and predicts the next
second's impressions, as does the trainer. Bytes are the records' keys and values. The snapshots
that trim the topic are left out; they add up to a third.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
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
    with Learner(model="ftrl", learned_retrieval=False) as learner:
        trainer, catalogue = learner.shell.trainer, learner.shell.catalogue
        with patch.object(trainer, "learn", wraps=trainer.learn) as learn:
            learner.learn(traffic.log, items=traffic.items, users=traffic.users)
    examples = Examples.merged([call.args[0] for call in learn.call_args_list])
    steps = examples.steps
    edges = np.searchsorted(steps["at"], steps["at"][0] + 1000 * np.arange(seconds + 1))
    size = messages_of(traffic.log).select(pl.col("key", "value").str.len_bytes().sum())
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
        self._complete_at = 0
        self.trainer.learn(Examples.merged(feed.seconds[:start_s]))
        self.publish(whole=True)

    def publish(self, *, whole: bool = False, save: bool = False) -> tuple[Version, int] | None:
        """The version and its bytes, unless the gate holds it."""
        trainer, report = self.trainer, self._report
        versioning.prepare(trainer, self.gates, report, None)
        interim = not save and versioning.may_be_interim(trainer, self._complete_at)
        version = versioning.next_version(
            trainer, self.gates, report.lineup, whole=whole, interim=interim
        )
        if version is None:
            return None
        if not version.interim:
            self._complete_at, report.lineup = trainer.tally.learned.impressions, version.lineup
            report.tally = trainer.tally
            report.measured = trainer.measuring.figures(trainer.tally.experiments)
            version = version._replace(report=msgspec.msgpack.encode(report))
        chunks = encode_version(version)
        self.replica.read(SimpleNamespace(topic="models", value=chunk) for chunk in chunks)
        return version, sum(map(len, chunks))

    def play(self, seconds: list[Examples], every_s: int) -> Iterator[tuple[Version, int] | None]:
        """Yield once a second, before that second is learned."""
        settings, sent = self.trainer.bundle.settings, None
        for second, examples in enumerate(seconds, 1):
            yield sent
            self.trainer.learn(examples)
            if second % settings.flush_interval.seconds == 0:
                self.trainer.flush()
            save = second % settings.checkpoint_interval.seconds == 0
            sent = self.publish(save=save) if save or second % every_s == 0 else None
        yield sent


def measure(feed: Feed, start_s: int, seconds: int, every_s: int, *, by_table: bool) -> list[str]:
    link, played = Link(load_settings(), feed, start_s), feed.seconds[start_s:][:seconds]
    total, tables, losses = 0, Counter[str](), []
    for sent, examples in zip(link.play(played, every_s), [*played, None], strict=True):
        if sent:
            total += sent[1]
            tables.update(_bytes_by_table(sent[0]) if by_table else {})
        if examples is not None:
            losses.append(_losses(link, examples, feed))
    if by_table:
        rows = [[name, f"{size / seconds / 1000:,.1f}"] for name, size in tables.most_common(10)]
        print_rows([f"Table, with a version every {every_s} s", "KB a second"], rows)
    served, own = np.concatenate(losses, axis=1)
    error = np.std(served - own) / np.sqrt(len(own))
    return [
        f"{every_s} s",
        f"{total / seconds / 1000:,.0f}",
        f"{total / seconds / feed.input_bytes_per_s:.0f}",
        f"{own.mean():.4f}",
        f"{np.mean(served - own):+.5f} ± {error:.5f}",
    ]


def _bytes_by_table(version: Version) -> dict[str, int]:
    def size(*names: str) -> int:
        rows = {name: version.rows[name] for name in names}
        return sum(map(len, encode_version(Version(1, 0, {}, rows))))

    names = (name.removesuffix(".rows") for name in version.rows if name.endswith(".rows"))
    return {name: size(f"{name}.rows", f"{name}.values") - size() for name in names}


def _losses(link: Link, examples: Examples, feed: Feed) -> np.ndarray:
    """[2, impressions]: the replica's and the trainer's, on impressions that neither has seen."""
    shown = take(examples.steps, np.flatnonzero(examples.steps["kind"] == Step.SHOWN))
    if not len(shown):
        return np.zeros((2, 0))
    batch = link.trainer._rows(examples, shown, np.zeros(len(shown), np.int8), []).batch
    p = np.array([one.bundle.model.predict(batch).p_click for one in (link.replica, link.trainer)])
    return -np.log(np.where(np.isin(shown["serial"], feed.clicked), p, 1 - p))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slates", type=int, default=10, help="a second")
    parser.add_argument("--start", type=int, default=600, help="seconds that are learned first")
    parser.add_argument("--seconds", type=int, default=120, help="that are measured")
    parser.add_argument("--every", nargs="+", type=int, default=[1, 10, 30], help="in seconds")
    parser.add_argument("--tables", action="store_true", help="also give the largest ones' bytes")
    given = parser.parse_args()
    feed = feed_of(given.slates, given.start + given.seconds + 90)  # until its windows have closed
    print(f"The input is {feed.input_bytes_per_s / 1000:.1f} KB a second.")
    rows = [
        measure(feed, given.start, given.seconds, s, by_table=given.tables) for s in given.every
    ]
    header = ["A version every", "KB a second", "Times the input", "Trainer's log-loss"]
    print_rows([*header, "Served, less that"], rows)


if __name__ == "__main__":
    main()
