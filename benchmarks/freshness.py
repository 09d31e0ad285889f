"""From feedback to its list under open-loop load, beside a bare Kafka echo.

    python -m benchmarks.freshness [--quick]

A worker and a trainer run the default models, and first learn a backlog. The window is 10 s, so
that labels flow at each load's own pace by the time that measuring begins. A delay counts from when
the event was due to be sent. The echo answers every event with an empty list, through librdkafka.

Every impression brings a list too, and the backlog's users fall idle meanwhile, so that their lists
are refreshed. `--quick` is one short round at 1,000 events a second, with no echo.

Last comes a load that asks for more lists than the worker can make. Its lists are counted against
the CPU time of its whole process, which also reads, joins, commits and loads versions.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
import polars as pl

from benchmarks import cluster
from benchmarks.load import CLICK_SHARE, DISLIKE_SHARE, SHOWN_SHARE, Played, Player
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic, settings_for
from freshrank.messages import Ranking
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.control import Control
from tests.deployment import Deployment

WINDOW_MS = 10_000
TARGET_LOAD = 1000
_LEAD_IN_S = 12
_SATURATING_LOAD, _SATURATING_S = 2000, 8
_LAST_VERSION_MS = 5000


def echo(address: str, topics: Topics) -> None:
    producer = cluster.producer_for(address, **{"linger.ms": 0})
    inputs = topics.impressions, topics.clicks, topics.dislikes
    consumer = cluster.consumer_for(address, *inputs)
    while True:
        if (record := consumer.poll(1)) is not None:
            event = msgspec.json.decode(record.value())
            answer = msgspec.json.encode(Ranking(event["user"], [], 0, event["ts"]))
            producer.produce(topics.scores, answer, record.key())
            producer.poll(0)


def window_to_weights_ms(
    played: Played, learned_before: int, learned_by_version: dict[int, int]
) -> np.ndarray:
    """Windows are learned in the order in which they close. A list names its worker's version."""
    closed = played.messages.filter(topic="impressions")["ts"].to_numpy() + WINDOW_MS
    closed = closed[closed < played.messages["ts"].max() - _LAST_VERSION_MS]  # lists still flow
    learned = [learned_by_version[version] for version in played.lists["version"]]
    first = np.searchsorted(learned, learned_before + np.arange(len(closed)), side="right")
    return np.append(played.lists["read"], np.inf)[first] - closed


def feedback_delays(played: Played) -> dict[str, np.ndarray]:
    since_ms = played.messages["ts"][0] + 1000 * _LEAD_IN_S
    topics = "clicks", "dislikes", "impressions"
    delays = {topic: played.freshness_ms(topic, since_ms) for topic in topics}
    if len(played.requests):
        delays["POST /rank"] = played.requests.filter(pl.col("ts") >= since_ms)["delay"].to_numpy()
    return delays


def lists_and_cpu(own: Deployment, pid: int, after_s: float, seconds: float) -> str:
    """What the process `pid` makes and spends in a stretch of time that is still to come."""
    readings = []
    for wait_s in after_s, seconds:
        time.sleep(wait_s)
        made = cluster.records_in(own, own.topics.scores)
        readings.append((made, cluster.cpu_seconds(pid), time.monotonic()))
    lists, cpu_s, wall_s = np.subtract(readings[1], readings[0])
    return (
        f"{lists / wall_s:,.0f} lists a second on {cpu_s / wall_s:.0%} of a core: "
        f"{lists / cpu_s:,.0f} lists a CPU second"
    )


def quantile(delays: np.ndarray, share: float) -> str:
    return f"{np.quantile(delays, share, method='higher'):,.1f}"


def print_rounds(rounds: dict[str, list[np.ndarray]]) -> None:
    rows = []
    for name, own in rounds.items():
        every = np.concatenate(own)
        figures = (quantile(every, share) for share in (0.5, 0.99))
        each = ", ".join(quantile(one, 0.99) for one in own)
        rows.append([name, f"{len(every):,}", *figures, each])
    print_rows([f"ms, at {TARGET_LOAD:,} events a second", "Count", "p50", "p99", "By round"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=30, help="measured, in each round")
    parser.add_argument("--loads", nargs="*", type=int, default=[100, 500, 2000, 4000])
    parser.add_argument("--users", type=int, default=100_000, help="fewer have longer histories")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--backlog", type=int, default=100_000, help="impressions")
    parser.add_argument("--roles", nargs="+", default=["worker", "trainer"], help="or: all")
    parser.add_argument("--quick", action="store_true", help="other defaults, for under 2 minutes")
    if parser.parse_args().quick:
        parser.set_defaults(
            rounds=1, seconds=20, loads=[], backlog=5000, users=20_000, items=20_000
        )
    given = parser.parse_args()
    seconds, loads = _LEAD_IN_S + given.seconds, [TARGET_LOAD] * given.rounds + given.loads
    traffic = Traffic(
        given.backlog + seconds * sum(loads) + _SATURATING_S * _SATURATING_LOAD,
        given.users,
        given.items,
        click_rate=CLICK_SHARE / SHOWN_SHARE,
        dislike_rate=DISLIKE_SHARE / SHOWN_SHARE,
    )
    rounds: dict[str, list[np.ndarray]] = defaultdict(list)
    curve = []
    with (
        cluster.local_broker() as address,
        cluster.deployment_on(address) as bare,
        cluster.deployment_on(address, window=f"{WINDOW_MS}ms", **settings_for(traffic)) as own,
        closing(cluster.consumer_for(address, own.topics.control)) as reports,
        multiprocessing.get_context("spawn").Pool(1) as pool,
        ThreadPoolExecutor(1) as thread,
    ):
        if not given.quick:
            pool.apply_async(echo, (address, bare.topics))
        cluster.send_attributes(own, traffic)
        cluster.start_roles(own, given.roles)
        print("The roles are ready; sending the backlog.", flush=True)
        player, echoed = (Player(address, one.topics, traffic) for one in (own, bare))
        player.send_past(given.backlog)
        control, learned_by_version = Control(), {}
        pid = own.processes[given.roles[0]].pid
        for number, load in enumerate(loads):
            own.wait_for(lambda: own.status().learned.impressions == player.shown)
            cluster.wait_for_lists(own)
            print(f"Playing {load:,} events a second for {seconds} s.", flush=True)
            learned_before = player.shown
            spent = thread.submit(lists_and_cpu, own, pid, _LEAD_IN_S, given.seconds)
            played = player.play(load, seconds, own.url(given.roles[0]))
            delays = feedback_delays(played)
            print(f"{spent.result()}.", flush=True)
            for report in cluster.trainer_reports(reports, control, wait_s=1):
                learned_by_version.setdefault(report.version, report.tally.learned.impressions)
            delays["window to weights"] = window_to_weights_ms(
                played, learned_before, defaultdict(int, learned_by_version)
            )
            if number >= given.rounds:
                figures = (f"{quantile(d, 0.5)} / {quantile(d, 0.99)}" for d in delays.values())
                curve.append([f"{load:,}", f"{len(played.lists) / seconds:,.0f}", *figures])
                continue
            if not given.quick:
                bare_delays = feedback_delays(echoed.play(load, seconds, None))
                delays["Kafka echo"] = np.concatenate(list(bare_delays.values()))
            for name, values in delays.items():
                rounds[name].append(values)
        spent = thread.submit(lists_and_cpu, own, pid, 4, _SATURATING_S - 3)
        player.play(_SATURATING_LOAD, _SATURATING_S, None)
        print(f"At {_SATURATING_LOAD:,} events a second, {spent.result()}.")
    print_rounds(rounds)
    if curve:
        print_rows(["Events a second; p50 / p99 in ms", "Lists a second", *delays], curve)


if __name__ == "__main__":
    main()
