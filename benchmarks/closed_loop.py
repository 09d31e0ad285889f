"""How good the lists are, in SIMULATED worlds whose users react to what they are served.

    python -m benchmarks.closed_loop [--worlds news video shop] [--policies NAME ...] [--seeds 0 1]
                                     [--size 0.25] [--vary fatigue=0.9] [--set model=ftrl]
    python -m benchmarks.closed_loop --kafka

`request` is freshrank's list made at each visit, and `topic` the one that waits for the user.
`untold` is `request` without being told of dislikes. benchmarks/policies.py has the others.

Figures are true chances, over the second half of the run. Gain is 0 for random lists and 1 for an
oracle. The last two columns are the first place's mean `p_click` over its true chance.

`--kafka` plays a short loop through a real broker and `freshrank run`, and the same loop embedded.
"""

import argparse
import json
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import msgspec

from benchmarks.cluster import local_broker
from benchmarks.policies import HAND_BUILT
from freshrank import Client, Learner
from freshrank.demo.loop import InProcess, Oracle, Outcome, Policy, play, yardsticks
from freshrank.demo.over_kafka import OverKafka
from freshrank.demo.simulation import Activity, Feed
from freshrank.demo.worlds import WORLDS, World
from freshrank.errors import FreshrankError
from freshrank.messages import ScoredItem
from freshrank.schema.queries import Ranked
from tests.deployment import Deployment

PAGES = 28_000  # at size 1
_ROLES = ("Worker", "Trainer")
OURS = ("request", "topic", "untold")

# A worker serves by wall time, and closes a quiet stream's windows by it. So the loop on Kafka runs
# in wall time, and its twin at the same pace on a simulated clock. The timers are short enough for
# a round to be learned before the next begins, as it is with rounds of minutes and the defaults.
BRISK_WORLD = {"round_ms": 1000, "reaction_ms": 80}
# Users click more, or luck would decide so short a run.
BRISK_WORLD |= {"users": 200, "items": 900, "visitors": 40, "base": -2.0}
BRISK_SETTINGS = {
    "window": "200ms",
    **dict.fromkeys(("settle", "commit_interval", "flush_interval", "publish_interval"), "100ms"),
}


class Untold(InProcess):
    """Its users dislike as before, but freshrank does not hear of it."""

    def deliver(self, activity: Activity, until_ms: int) -> None:
        super().deliver(replace(activity, dislikes=[]), until_ms)


class OverHttp(OverKafka):
    """Sends its events to Kafka, and asks for each list."""

    def __init__(self, client: Client, url: str) -> None:
        super().__init__(client)
        self._url = f"{url}/recommend"

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        return [self._ask(user).items for user in users]

    def _ask(self, user: str) -> Ranked:
        body, headers = msgspec.json.encode({"user": user}), {"Content-Type": "application/json"}
        with urlopen(Request(self._url, body, headers), timeout=60) as answer:
            return msgspec.json.decode(answer.read(), type=Ranked)


@contextmanager
def embedded(name: str, feed: Feed, settings: dict[str, Any]) -> Iterator[Policy]:
    if name in OURS:
        with Learner(**settings) as learner:
            serve = learner.published if name == "topic" else learner.recommend
            yield (Untold if name == "untold" else InProcess)(learner, serve)
    elif name in HAND_BUILT:
        yield HAND_BUILT[name](feed.world)
    else:
        yield Oracle(feed) if name == "oracle" else Policy()


@contextmanager
def deployed(name: str, address: str, settings: dict[str, Any]) -> Iterator[Policy]:
    prefix = uuid.uuid4().hex[:8]
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Deployment(address, prefix, Path(folder), partitions=2)) as deployment,
    ):
        deployment.common = {"kafka": address, "prefix": prefix, "http_port": 0} | {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in settings.items()
        }
        deployment.start()
        deployment.wait_for(lambda: all(f"{role} ready" in deployment.log() for role in _ROLES))
        client = deployment.client
        policy = OverKafka(client) if name == "topic" else OverHttp(client, deployment.url())
        with closing(policy):
            yield policy


def second_half(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome.total(outcomes[len(outcomes) // 2 :])


def compare(
    world: World,
    seed: int,
    rounds: int,
    names: Sequence[str],
    settings: dict[str, Any],
    address: str | None = None,
) -> Iterator[tuple[str, float, Outcome]]:
    """Each policy's gain and outcome. With a broker's address, freshrank also runs on that."""
    scale = list(map(second_half, zip(*yardsticks(world, seed, rounds), strict=True)))
    for name in names:
        for on_kafka in (False, True) if address and name in ("request", "topic") else (False,):
            feed = Feed(world, seed)
            made = deployed(name, address, settings) if on_kafka else embedded(name, feed, settings)
            with made as policy:
                outcome = second_half(list(play(feed, policy, rounds)))
            yield name + ", Kafka" * on_kafka, outcome.gain(*scale), outcome


def row(name: str, gain: float, outcome: Outcome) -> str:
    shown, is_ours = outcome.shown, name.startswith(OURS)
    firsts = (outcome.new_p_click, outcome.new_chance), outcome[-2:]
    ratios = [f"{p / chance:.2f}" if is_ours and chance else "-" for p, chance in firsts]
    return (
        f"  {name:15}{gain:5.2f}{outcome.expected_clicks / shown:8.2%}"
        f"{outcome.expected_dislikes / shown:10.2%}{outcome.repeats / shown:9.0%}"
        f"{ratios[0]:>15}{ratios[1]:>9}"
    )


def assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, pairs = parser.add_argument, {"nargs": "+", "type": assignment, "metavar": "NAME=VALUE"}
    add("--worlds", nargs="+", choices=WORLDS, help="all, or news with --kafka")
    add("--policies", nargs="+", choices=["random", "oracle", *HAND_BUILT, *OURS])
    add("--seeds", nargs="+", type=int, default=[0])
    add("--size", type=float, help=f"1 is {PAGES:,} pages; 0.05 with --kafka")
    add("--vary", **pairs, default=[], help="a rule of the worlds: freshrank/demo/worlds.py")
    add("--set", **pairs, default=[], help="a setting of freshrank")
    add("--kafka", action="store_true")
    args = parser.parse_args()
    if unknown := dict(args.vary).keys() - {field.name for field in fields(World)}:
        parser.error(f"a world has no rule called {', '.join(sorted(unknown))}")

    size = args.size or (0.05 if args.kafka else 1)
    names = args.policies or [*(() if args.kafka else HAND_BUILT), "request", "topic"]
    varied = (BRISK_WORLD if args.kafka else {}) | dict(args.vary)
    settings = (BRISK_SETTINGS if args.kafka else {}) | dict(args.set)
    chosen = args.worlds or (["news"] if args.kafka else WORLDS)
    try:
        worlds = {name: replace(WORLDS[name].scaled(size), **varied) for name in chosen}
    except FreshrankError as error:
        parser.error(str(error))
    with ExitStack() as stack:
        address = stack.enter_context(local_broker()) if args.kafka else None
        for name, world in worlds.items():
            rounds = max(round(size * PAGES / world.visitors), 2)
            for seed in args.seeds:
                print(f"{name}, simulated, seed {seed}: {rounds} rounds of {world.visitors} pages")
                print(f"{'':18}gain  clicks  dislikes  repeats  p_click: first   repeat")
                for result in compare(world, seed, rounds, names, settings, address):
                    print(row(*result), flush=True)


if __name__ == "__main__":
    main()
