"""How often a test between arms shows a difference that is not there, and finds one that is.

Each test goes through the trainer's own counting and intervals, and is looked at again each time
that its data have grown by 6%. The users are simulated, but for `kuairand`, which splits a real
log's users at random.

FRESHRANK_DATA=... python -m benchmarks.experiments [--tests 200] [WORLD...]
"""

import argparse
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from freshrank.config import load_settings
from freshrank.core.experiments.counts import Labels
from freshrank.core.experiments.measuring import Measuring
from freshrank.core.experiments.records import Records
from freshrank.kernels.columns import Array, take
from freshrank.messages import DAY_MS
from freshrank.schema.assignment import Assignment, buckets_of

START_MS, LENGTH_MS, PAGE = 1_767_225_600_000, 14 * DAY_MS, 10
KINDS = {"watch_ms": {"value": True}}
GROWTH = 1.06


@dataclass(frozen=True)
class World:
    """Two weeks of a feed. Each visit shows a page, and its clicks bring watch time."""

    users: int = 20_000
    returns: float = 4  # a user's mean visits after the first; log-normal among users
    spread: float = 1.2  # of that logarithm
    click_rate: float = 0.1  # users' own have a standard deviation of 0.7 times this
    dislike_rate: float = 0.005  # and of twice this
    shares: tuple[float, ...] = (0.5,)  # of the arms beside the control
    robots: int = 0  # each is shown a twentieth as much as all people, and clicks half of it


WORLDS = {
    "typical": World(),
    "rare-clicks": World(click_rate=0.005, dislike_rate=0.0002),
    "small-share": World(shares=(0.05,)),
    "few-users": World(users=500),
    "heavier-tail": World(spread=2),
    "robots": World(robots=3),
    "four-arms": World(shares=(0.25, 0.25, 0.25)),
    "few-rare-small": World(users=2000, click_rate=0.01, shares=(0.05,)),
}


class Outcome(NamedTuple):
    """What any look at one test has shown. Over many tests, each is a sum."""

    difference: bool  # in any arm and kind
    found: bool  # that the first arm has more clicks
    missed: bool  # an interval for its clicks left the truth out
    mismatch: bool
    judged: bool  # its clicks are no longer too early at the end
    trends: float  # the share of looks at which the feed's clicks were rising or falling


def split_of(world: World) -> Assignment:
    shares = dict(zip("bcd", world.shares, strict=False))
    return Assignment(serving=list(shares)).with_shares(shares)


def simulate(world: World, lift: float, rng: np.random.Generator) -> Labels:
    """Arm b's users click `lift` more."""
    count, spread = world.users + world.robots, world.spread
    keys = rng.integers(1 << 63, size=count)
    visits = 1 + rng.poisson(world.returns * rng.lognormal(-(spread**2) / 2, spread, count))
    clicking = world.click_rate * rng.gamma(2, 1 / 2, count)
    visits[world.users :], clicking[world.users :] = visits[: world.users].sum() // 20, 0.5
    clicking *= 1 + lift * (split_of(world).owners()[buckets_of(keys)] == "b")
    disliking = world.dislike_rate * rng.gamma(1 / 4, 4, count)
    patience = rng.lognormal(9, 0.7, count)

    visitors = rng.permutation(np.repeat(np.arange(count), visits))
    times = START_MS + np.sort(rng.integers(LENGTH_MS, size=len(visitors)))
    users, values = visitors.repeat(PAGE), np.zeros((PAGE * len(visitors), 3), np.float32)
    luck = rng.random(len(users))
    values[:, 0], values[:, 1] = luck < clicking[users], 1 - luck < disliking[users]
    clicked = np.flatnonzero(values[:, 0])
    values[clicked, 2] = patience[users[clicked]] * rng.lognormal(0, 1.5, len(clicked))
    return Labels(keys[users], times.repeat(PAGE), np.zeros(len(users), bool), values)


def resplit(log: pl.DataFrame, rng: np.random.Generator) -> Labels:
    users = log["user"].to_numpy()
    keys = rng.integers(1 << 63, size=users.max() + 1)
    values = np.ascontiguousarray(log.select("click", "dislike", *KINDS).to_numpy(), np.float32)
    return Labels(keys[users], log["ts"].to_numpy().copy(), np.zeros(len(users), bool), values)


def watch(world: World, labels: Labels, lift: float, growth: float = GROWTH) -> Outcome:
    split, records, rows = split_of(world), Records(), len(labels.users)
    measuring = Measuring(load_settings(feedback=KINDS, arms={name: {} for name in split.serving}))
    measuring.follow(records, split, 0)
    ends = np.geomspace(500, rows, round(np.log(rows / 500) / np.log(growth))).round().astype(int)
    looks = []
    for start, stop in pairwise([0, *ends]):
        measuring.add(records, take(labels, np.arange(start, stop)))
        measured = measuring.figures(records)
        results = measured.tests[0].results
        clicks = results["b"].differences["click"]
        verdicts = {one.verdict for own in results.values() for one in own.differences.values()}
        low, high = -1 if clicks.low is None else clicks.low, clicks.high
        looks.append(
            Outcome(
                bool(verdicts & {"higher", "lower"}),
                clicks.verdict == "higher",
                low > lift or (high is not None and high < lift),
                "mismatch" in verdicts,
                False,
                measured.feed.trends["click"].verdict in ("rising", "falling"),
            )
        )
    ever = Outcome(*np.any(looks, axis=0))
    return ever._replace(judged=clicks.low is not None, trends=np.mean([x.trends for x in looks]))


def run(world: World, lift: float, tests: int, growth: float = GROWTH) -> Outcome:
    """Sums over the tests."""
    rng = np.random.default_rng([0, round(100 * lift)])
    return total([watch(world, simulate(world, lift, rng), lift, growth) for _ in range(tests)])


def total(outcomes: list[Outcome]) -> Outcome:
    sums: Array = np.sum(outcomes, axis=0)
    return Outcome(*sums.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=[*WORLDS, "kuairand"])
    parser.add_argument("--tests", type=int, default=200, help="A/A tests; half as many lifted")
    arguments = parser.parse_args()
    tests, lifted = arguments.tests, arguments.tests // 2
    for name in arguments.worlds:
        if name == "kuairand":
            file = Path(os.environ["FRESHRANK_DATA"], "kuairand", "all_actions.csv.gz")
            log, rng = pl.read_csv(file).sort("ts"), np.random.default_rng(0)
            same = total([watch(World(), resplit(log, rng), 0) for _ in range(tests)])
        else:
            same = run(WORLDS[name], 0, tests)
        print(
            f"{name}, {tests} A/A tests: {same.difference:.0f} ever showed a difference, "
            f"{same.mismatch:.0f} a mismatch; {same.judged:.0f} were judged; the feed had a trend "
            f"at {same.trends / tests:.2%} of looks",
            flush=True,
        )
        if name in WORLDS:
            better = run(WORLDS[name], 0.1, lifted)
            print(
                f"{name}, {lifted} tests with 10% more clicks: {better.found:.0f} found it, and "
                f"{better.missed:.0f} intervals ever left it out",
                flush=True,
            )


if __name__ == "__main__":
    main()
