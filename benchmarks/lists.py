"""What a worker pays for lists and for model versions, as the live items grow.

    python -m benchmarks.lists [--items 100000 1000000] [--rounds 5] [--rules]

There are as many users as items. All items are listed and live. After a warm-up, each round has the
trainer learn `--events` more; a replica then loads that delta and makes lists for their users. All
times are CPU time, and those of lists leave out the ranker's own `predict`.

With `--rules`, it compares whole lists, ranker included, under each of RULES and under none. Each
round has new users, a new model version and, before every eighth list, an update of an item.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
import polars as pl

from benchmarks.rounds import print_rows
from benchmarks.traffic import FEEDBACK_DELAY_MS, START_MS, Traffic
from freshrank.config import load_settings
from freshrank.config.candidates import FEW_CANDIDATES
from freshrank.core.bundle import ModelBundle
from freshrank.core.joining.merge import in_order
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training import trainer
from freshrank.embedded.shell import Embedded
from freshrank.kernels import tables
from freshrank.kernels.columns import take
from freshrank.messages import ItemUpdate, UserUpdate
from freshrank.schema.events import CLICK, IMPRESSION, Events
from freshrank.schema.examples import Examples, Step
from freshrank.schema.keys import keys_of
from freshrank.state.users.sequences import ServingFeatures

USERS, TOGETHER = 128, 32
HOUR_MS = 3_600_000

# About 1% of the items pass each, unless its name says otherwise.
RULES: dict[str, dict[str, object]] = {
    "No rule": {},
    "The same for all": {"where": "item.lang = 'l7'"},
    "By language and age": {"where": "item.lang = user.lang AND item.min_age <= user.age"},
    "By 10 followed channels": {"where": "item.channel IN user.follows"},
    "A new rule in each request": {},
    "`max_age`": {"max_age": "10h"},
    "By language, with `max_per`": {"where": "item.lang = user.lang", "max_per": {"channel": 2}},
    "By age, which most pass": {"where": "item.min_age <= user.age"},
    "`max_per` alone": {"max_per": {"channel": 2}},
}

Figures = dict[str, float]


def cpu_ms(work: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return 1000 * (time.process_time() - started)


@contextmanager
def timing(owner: object, name: str) -> Iterator[list[float]]:
    """The milliseconds of each call of that function."""
    function, calls_ms = getattr(owner, name), []

    def timed(*arguments: object) -> object:
        started, result = time.process_time(), function(*arguments)
        calls_ms.append(1000 * (time.process_time() - started))
        return result

    with patch.object(owner, name, timed):
        yield calls_ms


class Deployment:
    """A trainer, and a worker's replica of it."""

    def __init__(self, engine: Embedded, traffic: Traffic, ruled: bool) -> None:
        self.engine, self.bundle = engine, engine.trainer.bundle
        self.replica = ModelBundle(engine.settings, "cpu")
        self.scorer = Scorer(engine.settings, self.replica, engine.catalogue)
        with patch.object(self.replica, "unirec", None):
            self.plain_scorer = Scorer(engine.settings, self.replica, engine.catalogue)
        self.events = events_of(traffic.log)
        self.done = 0

        rows = traffic.items.with_columns(pl.col("tags").str.split("|")).iter_rows(named=True)
        self.random = Random(0)
        more = self.ruled_attributes if ruled else dict
        engine.update_items(ItemUpdate(row.pop("item"), row | more()) for row in rows)
        names = traffic.items["item"].cast(str).to_list()
        keys = keys_of(names)
        named = dict(zip(keys.tolist(), names, strict=True))
        self.bundle.items.observe(keys, np.zeros(len(keys), bool), named)

    def join(self, count: int) -> Examples:
        events = take(self.events, np.arange(self.done, self.done + count))
        self.done += count
        return self.engine.join(events, int(events.rows["at"][-1]))

    def latest_users(self, count: int) -> list[str]:
        return list(dict.fromkeys(self.events.user_names[: self.done][::-1]))[:count]

    def delta(self) -> tables.Snapshot:
        served = self.bundle.served_tables()
        rows = tables.snapshot(served, tables.CHANGED)
        tables.mark_shipped(served, rows)
        return rows

    def load(self, delta: tables.Snapshot) -> None:
        tables.load(self.replica.served_tables(), delta, whole=False)
        self.replica.version += 1

    def round(self, events: int) -> Figures:
        examples = self.join(events)
        with timing(trainer, "learn_items") as learning:
            self.engine.learn(examples)
        clicks = np.count_nonzero(examples.steps["kind"] == Step.CLICKED)
        users = self.latest_users(USERS)
        serving, delta = self.engine.partition.serving_features(users), self.delta()
        loading = cpu_ms(self.load, delta)
        first, again = (self.list_ms(self.scorer, users[:1], serving, 1) for _ in range(2))
        self.list_ms(self.plain_scorer, users[:1], serving, 1)  # it too has to catch up
        figures = {
            "Training retrieval, µs a click": 1000 * sum(learning) / clicks,
            "A delta, MB": sum(array.nbytes for array in delta.values()) / 1e6,
            "Loading it, ms": loading,
            "Added to the next list, ms": first - again,
        }
        for name, scorer in (("with", self.scorer), ("without", self.plain_scorer)):
            for together in (1, TOGETHER):
                each_ms = self.list_ms(scorer, users, serving, together)
                figures[f"A list {name} UniRec, {together} at a time, ms"] = each_ms
        return figures

    def ruled_attributes(self) -> dict[str, str | float]:
        random = self.random
        return {
            "lang": f"l{random.randrange(100)}",
            "min_age": random.choice([0, 0, 12, 16, 18]),
            "channel": f"c{random.randrange(1000)}",
            "price": random.randrange(10_000) / 100,
            "published": START_MS - random.randrange(1000 * HOUR_MS),
        }

    def ruled_round(self, events: int) -> Figures:
        engine, random = self.engine, self.random
        engine.learn(self.join(events))
        users = self.latest_users(2 * TOGETHER)
        for user in users:
            follows = [f"c{n}" for n in random.sample(range(1000), 10)]
            own = {"lang": f"l{random.randrange(100)}", "age": random.randrange(12, 80)}
            engine.update_users([UserUpdate(user, own | {"follows": follows})])
        self.load(self.delta())
        self.scorer.catch_up()
        figures = {f"{name}|{together}": 0.0 for together in (1, TOGETHER) for name in RULES}
        for together, some in ((1, users[:TOGETHER]), (TOGETHER, users[TOGETHER:])):
            for start in range(0, TOGETHER, together):
                if not start % 8:
                    item = random.randrange(len(engine.catalogue.listed))
                    engine.update_items([ItemUpdate(item, self.ruled_attributes())])
                    self.scorer.catch_up()
                serving = engine.partition.serving_features(own := some[start : start + together])
                for number, name in random.sample(list(enumerate(RULES)), len(RULES)):
                    low = random.randrange(9900) / 100
                    where = f"item.price BETWEEN {low} AND {low + 1}" if "request" in name else None
                    started = time.process_time()
                    lists = self.scorer.rank(own, serving, ListRequest(str(number), where=where))
                    figures[f"{name}|{together}"] += (
                        1000 * (time.process_time() - started) / TOGETHER
                    )
                    assert {len(one.items) for one in lists} == {engine.settings.top_k}, name
        return figures

    def list_ms(
        self, scorer: Scorer, users: list[str], serving: ServingFeatures, together: int
    ) -> float:
        total = 0.0
        with timing(self.replica.model, "predict") as predicting:
            for start in range(0, len(users), together):
                some = users[start : start + together]
                total += cpu_ms(scorer.rank, some, take(serving, start + np.arange(len(some))))
        return (total - sum(predicting)) / len(users)

    def recall(self) -> float:
        """The share of exact search's items that UniRec's source holds."""
        settings, catalogue = self.engine.settings, self.engine.catalogue
        users = self.latest_users(TOGETHER)
        serving = self.engine.partition.serving_features(users)
        whole = replace(settings.unirec, exact_up_to=settings.max_items)
        both = (Candidates(self.replica, catalogue, search) for search in (settings.unirec, whole))
        usual, exact = (one.sources(serving, FEW_CANDIDATES)["unirec"] for one in both)
        return float(np.mean(list(map(np.isin, exact, usual))))


def events_of(log: pl.DataFrame) -> Events:
    sources = []
    for kind, rows, delay_ms in (
        (IMPRESSION, log, 0),
        (CLICK, log.filter(click=1), FEEDBACK_DELAY_MS),
    ):
        users, items = (rows[name].cast(str).to_list() for name in ("user", "item"))
        sources.append(Events.of(kind, users, items, rows["ts"].to_numpy() + delay_ms))
        sources[-1].rows["at"] = sources[-1].rows["ts"]
    return in_order(sources)


def measure(items: int, warm_up: int, events: int, rounds: int, ruled: bool) -> dict[str, str]:
    surfaces = {str(number): rules for number, rules in enumerate(RULES.values()) if ruled}
    settings = load_settings(
        max_items=1 << (2 * items).bit_length(), device="cpu", surfaces=surfaces
    )
    spare = (rounds + 1) * events
    traffic = Traffic(warm_up + spare, user_count=items, item_count=items)
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        deployment = Deployment(engine, traffic, ruled)
        one_round = deployment.ruled_round if ruled else deployment.round
        engine.learn(deployment.join(warm_up))
        deployment.load(deployment.delta())
        one_round(events)  # loads the compiled kernels
        for _ in range(rounds):
            for name, figure in one_round(events).items():
                figures[name].append(figure)
        if ruled:
            return against_no_rule(figures)
        recall = deployment.recall()
    return {
        name: f"{statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})"
        for name, own in figures.items()
    } | {"Recall against exact search": f"{recall:.4f}"}


def against_no_rule(figures: dict[str, list[float]]) -> dict[str, str]:
    found = {}
    for key, own in figures.items():
        name, together = key.split("|")
        ratio = statistics.median(np.divide(own, figures[f"No rule|{together}"]))
        found[f"{name}, {together} at a time"] = f"{statistics.median(own):.2f} ms, ×{ratio:.2f}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--warm-up", type=int, default=150_000, help="events learned first")
    parser.add_argument("--events", type=int, default=2000, help="in each delta")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rules", action="store_true", help="compare lists under rules")
    args = parser.parse_args()
    columns = [
        measure(items, args.warm_up, args.events, args.rounds, args.rules) for items in args.items
    ]
    print_rows(
        ["", *(f"{items:,} items" for items in args.items)],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


if __name__ == "__main__":
    main()
