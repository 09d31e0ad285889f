"""Events a second from Kafka to learned weights, beside the usual Faust pipeline.

    python -m benchmarks.throughput [--feed]

freshrank runs with its defaults, as a worker and a trainer. Once both are ready, the whole traffic
appears at once, as one committed transaction. The clock stops when the trainer has published
weights that have learned `--events` of them. The peer takes many minutes for as many, so it
works through them once, a share in each round. The broker runs on the same cores throughout.
The `--scaled` models also run with a million users and a million items.

The traffic is simulated. With `--feed` it has slates, rare clicks, full histories and more kinds of
feedback. Only shown items, clicks and dislikes count as events, since no peer learns the others.
"""

import argparse
import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import polars as pl

from benchmarks import cluster
from benchmarks.rounds import interleave, print_rows, print_table
from benchmarks.traffic import FEED, Traffic, as_variables, settings_for
from benchmarks.usual_pipeline import REPORT_EVERY
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.control import Control
from tests.deployment import PROGRAM

PEER = "the usual pipeline"
MODELS = {
    "ftrl": {"model": "ftrl", "learned_retrieval": False},
    "wide-deep": {"model": "wide-deep", "learned_retrieval": False},
    "dfn+unirec": {},
}
_STILL_OPEN = 150_000  # impressions sent beyond the count, whose times close its last windows

Details = defaultdict[str, list[float]]


def traffic_for(events: int, ids: int = 100_000, *, feed: bool = False) -> Traffic:
    like = FEED if feed else Traffic(user_count=ids, item_count=ids)
    return replace(like, impressions=int(events / (1 + like.click_rate)) + _STILL_OPEN)


def drain(
    address: str,
    traffic: Traffic,
    events: int,
    roles: list[str],
    settings: dict[str, object],
    details: Details,
    program: Sequence[str] = PROGRAM,
) -> float:
    with cluster.deployment_on(
        address, **as_variables(settings | settings_for(traffic))
    ) as deployment:
        topics, control = deployment.topics, Control()
        cluster.send_attributes(deployment, traffic)
        cluster.start_roles(deployment, roles, program)
        producer = cluster.producer_for(address, **{"transactional.id": topics.name("traffic")})
        producer.init_transactions()
        producer.begin_transaction()
        cluster.send(producer, topics.prefix, cluster.messages_of(traffic.log))
        pids = {role: process.pid for role, process in deployment.processes.items()}
        with closing(cluster.consumer_for(address, topics.control)) as reports:
            before = {role: cluster.cpu_seconds(pid) for role, pid in pids.items()}
            started = time.monotonic()
            producer.commit_transaction()
            learned, version, list_rate = 0, 0, None
            while learned < events:
                for report in cluster.trainer_reports(reports, control, wait_s=0.1):
                    if report.version > version:  # any other report comes without weights
                        own, version = report.tally.learned, report.version
                        learned = own.impressions + own.clicks + own.dislikes
                deployment.check_alive()
                elapsed = time.monotonic() - started
                if list_rate is None and _applied(control, topics) >= events / traffic.slate:
                    list_rate = cluster.records_in(deployment, topics.scores) / elapsed
        details["Lists a second, while draining"].append(list_rate)
        details["Lists a second, in all"].append(
            cluster.records_in(deployment, topics.scores) / elapsed
        )
        for role, pid in pids.items():
            spent_s = cluster.cpu_seconds(pid) - before[role]
            details[f"CPU µs an event, {role}"].append(1e6 * spent_s / learned)
            details[f"Peak MB, {role}"].append(cluster.peak_megabytes(pid))
        status = deployment.status()
        status.skipped.pop("already_labelled", 0)  # a simulated slate may hold an item twice
        assert not any(status.skipped.values()) and not status.dead_letters, status
        assert all("trouble" not in deployment.log(role) for role in roles), deployment.log(
            roles[0]
        )
    return learned / elapsed


def _applied(control: Control, topics: Topics) -> int:
    """By the worker."""
    return sum(at for (topic, _), at in control.progress().items() if topic != topics.users)


@contextmanager
def usual_pipeline(address: str, traffic: Traffic, events: int) -> Iterator[Callable[[], float]]:
    """Each call gives the running peer about so many more events, and returns its rate."""
    messages = cluster.messages_of(replace(traffic, has_actions=False).log)
    per_message = sum(traffic.counts) / messages.height  # a slate is one message
    share = math.ceil(events / per_message / REPORT_EVERY) * REPORT_EVERY
    with cluster.deployment_on(address) as deployment:
        prefix, folder = deployment.topics.prefix, traffic.write(deployment.folder)
        command = [sys.executable, "-m", "benchmarks.usual_pipeline", address, prefix, folder]
        shares: Iterator[pl.DataFrame] = messages.iter_slices(share or 1)

        def next_share() -> float:
            cluster.send(cluster.producer_for(address), prefix, next(shares))
            lines = [peer.stdout.readline().split() for _ in range(share // REPORT_EVERY)]
            (first, started), (last, ended) = lines[1 + len(lines) // 20], lines[-1]  # all is sent
            return per_message * (int(last) - int(first)) / (float(ended) - float(started))

        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
            try:
                yield next_share
            finally:
                peer.kill()


def print_details(details: dict[str, Details]) -> None:
    header = list(next(iter(details.values())))
    rows = [
        [name, *(f"{statistics.median(own[column]):,.0f}" for column in header)]
        for name, own in details.items()
    ]
    print_rows(["", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--feed", action="store_true", help="and no --scaled models")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--scaled", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--roles", nargs="+", default=["worker", "trainer"], help="or: all")
    parser.add_argument("--peer-events", type=int, default=2_000_000, help="0 leaves it out")
    given = parser.parse_args()
    usual, large = traffic_for(given.events, feed=given.feed), traffic_for(given.events, 1_000_000)
    runs = {model: (usual, model) for model in given.models}
    if not given.feed:
        runs |= {f"{model}, 10 times the ids": (large, model) for model in given.scaled}
    share = given.peer_events // given.rounds
    details: dict[str, Details] = {name: defaultdict(list) for name in runs}
    with cluster.local_broker() as address, usual_pipeline(address, usual, share) as peer:
        own = {
            name: partial(
                drain, address, traffic, given.events, given.roles, MODELS[model], details[name]
            )
            for name, (traffic, model) in runs.items()
        }
        peers = {PEER: peer} if share else {}
        print_table("Events a second", interleave(peers | own, given.rounds), *peers)
    if details:
        print_details(details)


if __name__ == "__main__":
    main()
