"""Each call that users make, on small and large inputs, beside the release and the peers.

    python -m benchmarks.interfaces [client] [http] [learner] [--rounds 2]

Every figure is a time. The traffic is simulated. `benchmarks.release` has Kafka and `replay`.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import cluster
from benchmarks.interfaces import clients, learners, requests
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic
from freshrank.messages import Ranking, ScoredItem
from tests import released

Contenders = dict[str, Callable[[], Iterable[tuple[str, float]]]]

# Each user has about 100 impressions, so that their histories are full.
SIZES = {"1,000 items": Traffic(5000, 50, 1000), "100,000 items": Traffic(60_000, 600, 100_000)}


def compare(title: str, contenders: Contenders, rounds: int) -> None:
    """Print each figure's median for each contender that has it."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for contender, figures in [*contenders.items()] * rounds:
        for name, figure in figures():
            found[name][contender].append(figure)
            print(f"{contender}: {name} {figure:.3f}", file=sys.stderr)
    rows = [[name, *(_shown(own[one]) for one in contenders)] for name, own in found.items()]
    print_rows([title, *contenders], rows)


def _shown(figures: list[float]) -> str:
    if not figures:
        return ""
    median = statistics.median(figures)
    return f"{median:,.{0 if median >= 100 else 1 if median >= 10 else 2}f}"


def client(rounds: int) -> None:
    def figures(tree: Path, kind: str) -> Iterable[tuple[str, float]]:
        code = "from benchmarks.interfaces.clients import main; main()"
        return json.loads(released.run(tree, kind, address, made.topics.prefix, code=code)).items()

    with cluster.local_broker() as address, cluster.deployment_on(address) as made:
        producer, random = cluster.producer_for(address), np.random.default_rng(0)
        for user in (f"user-{number}" for number in range(clients.LISTS)):
            scores = enumerate(random.random((50, 3), np.float32).tolist())
            ranking = Ranking(user, [ScoredItem(f"item-{at}", *own) for at, own in scores], 1, 0)
            producer.produce(made.topics.scores, msgspec.json.encode(ranking), user)
        assert producer.flush(120) == 0, "Kafka did not take every message"
        contenders = {"Now": partial(figures, released.ROOT, "Client")}
        contenders["0.1.0"] = partial(figures, released.check_out(), "Client")
        contenders |= {kind: partial(figures, released.ROOT, kind) for kind in [*clients.KINDS][1:]}
        compare("The Client", contenders, rounds)


def http(rounds: int) -> None:
    with cluster.local_broker() as address:
        contenders: Contenders = {
            f"{name}, {size}": partial(requests.figures, tree, address, traffic)
            for size, traffic in SIZES.items()
            for name, tree in (("Now", released.ROOT), ("0.1.0", released.check_out()))
        }
        compare("HTTP", contenders, rounds)


def learner(rounds: int) -> None:
    contenders: Contenders = {size: partial(learners.figures, own) for size, own in SIZES.items()}
    *_, (size, large) = SIZES.items()
    linear = {"model": "ftrl", "learned_retrieval": False}
    contenders[f"`ftrl`, {size}"] = partial(learners.figures, large, **linear)
    contenders[f"River, {size}"] = partial(learners.river_figures, large)
    compare("`Learner`", contenders, rounds)


PARTS = {"client": client, "http": http, "learner": learner}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    for part in given.parts:
        PARTS[part](given.rounds)


if __name__ == "__main__":
    main()
