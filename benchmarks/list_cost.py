"""The CPU time of a whole list with the default models, by how many are made together.

    python -m benchmarks.list_cost [--items 20000] [--rounds 5]

It counts gathering, ranking and encoding, on one thread, and no talk with Kafka. Each round has a
new model version. With few users every history is full, and with many most hold a few items.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.lists import Deployment, cpu_ms
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic
from freshrank.config import load_settings
from freshrank.core.serving.scorer import Scorer
from freshrank.core.serving.upkeep import as_published
from freshrank.embedded.shell import Embedded
from freshrank.kernels.columns import take
from freshrank.messages import UserUpdate
from freshrank.state.users.sequences import ServingFeatures

POPULATIONS = {"Full histories": 128, "Short histories": 20_000}  # users
LISTS, TOGETHER = 32, (1, 4, 8, 16, 32)
WARM_UP, EVENTS = 30_000, 500  # learned first, and for each version


def make_lists(scorer: Scorer, users: list[str], serving: ServingFeatures, together: int) -> None:
    for start in range(0, len(users), together):
        own = take(serving, start + np.arange(together))
        for ranking in scorer.rank(users[start : start + together], own):
            msgspec.json.encode(as_published(ranking))


def one_round(deployment: Deployment) -> dict[str, float]:
    deployment.engine.learn(deployment.join(EVENTS))
    deployment.load(deployment.delta())
    scorer, users = deployment.scorer, deployment.latest_users(LISTS)
    catching_up = cpu_ms(scorer.catch_up)
    serving = deployment.engine.partition.serving_features(users)
    return {
        f"A list, {together} at a time": cpu_ms(make_lists, scorer, users, serving, together)
        / LISTS
        for together in TOGETHER
    } | {"Preparing the sources for a new version": catching_up}


def measure(users: int, items: int, rounds: int) -> dict[str, str]:
    traffic, figures = Traffic(WARM_UP + (rounds + 1) * EVENTS, users, items), defaultdict(list)
    settings = load_settings(device="cpu", window="2s")
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        deployment = Deployment(engine, traffic, ruled=False)
        profiles = traffic.users.iter_rows(named=True)
        engine.update_users([UserUpdate(row.pop("user"), row) for row in profiles])
        engine.learn(deployment.join(WARM_UP))
        one_round(deployment)  # loads the compiled kernels
        for _ in range(rounds):
            for name, figure in one_round(deployment).items():
                figures[name].append(figure)
    return {
        name: f"{statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})"
        for name, own in figures.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    columns = [measure(users, given.items, given.rounds) for users in POPULATIONS.values()]
    print_rows(
        ["ms of CPU", *POPULATIONS],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


if __name__ == "__main__":
    main()
