"""What re-keying costs one worker and two, on simulated events: `python -m benchmarks.rekeying`.

Each burst is sent at full speed, and counts as done when `lag` is 0. No trainer runs, so the
workers copy and join, and make no lists.
"""

import argparse
import time
from pathlib import Path

import polars as pl

from benchmarks.cluster import (
    PARTITIONS,
    cpu_seconds,
    deployment_on,
    local_broker,
    messages_of,
    producer_for,
    send,
)
from benchmarks.traffic import Traffic
from tests import released
from tests.deployment import PROGRAM, Deployment
from tests.foreign import create
from tests.web.calls import call

SECTIONS = "impressions", "clicks", "dislikes"
# Each case's topics, after the deployment's prefix, and librdkafka's partitioner.
CASES = {
    "keyed by user": ("", "murmur2_random"),
    "unkeyed": ("", "random"),
    "mapped, unkeyed": ("theirs.", "random"),
}


class Bursts:
    """The same traffic again and again, each time after the last."""

    def __init__(self, deployment: Deployment, traffic: Traffic) -> None:
        self._deployment, self._log, self._count = deployment, traffic.log, 0

    def measure(self, case: str, rows: int | None = None) -> tuple[int, float, list[float]]:
        """Its events, the seconds until all were applied, and each worker's CPU seconds."""
        deployment, (names, partitioner) = self._deployment, CASES[case]
        span_ms = self._log["ts"][-1] - self._log["ts"][0] + 60_000
        log = self._log[:rows].with_columns(pl.col("ts") + self._count * span_ms)
        messages = messages_of(log, first_id=self._count * self._log.height)
        self._count += 1
        options = {"partitioner": partitioner, "sticky.partitioning.linger.ms": 0}
        producer = producer_for(deployment.settings.kafka, **options)
        pids = [process.pid for process in deployment.processes.values()]
        started, before = time.monotonic(), list(map(cpu_seconds, pids))
        send(producer, deployment.topics.name(names), messages)
        while deployment.status().lag:
            deployment.check_alive()
            time.sleep(0.5)
        used = [cpu_seconds(pid) - then for pid, then in zip(pids, before, strict=True)]
        return messages.height, time.monotonic() - started, used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=400_000, help="in each burst")
    parser.add_argument("--tree", type=Path, help="another checkout, whose workers to run")
    given = parser.parse_args()
    program = released.program(given.tree) if given.tree else PROGRAM
    traffic = Traffic(given.impressions, user_count=20_000, item_count=20_000)

    with local_broker() as address, deployment_on(address, role="worker") as deployment:
        theirs = {name: deployment.topics.name(f"theirs.{name}") for name in SECTIONS}
        create(deployment.settings, dict.fromkeys(theirs.values(), PARTITIONS))
        deployment.common |= {f"sources__{name}__topic": topic for name, topic in theirs.items()}
        bursts = Bursts(deployment, traffic)
        print("workers  events are       events/s  CPU µs an event, by worker")
        for workers in 1, 2:
            deployment.start(name := f"worker-{workers}", program)
            deployment.wait_for(lambda name=name: "Worker ready" in deployment.log(name))
            for url in map(deployment.url, deployment.processes):
                deployment.wait_for(lambda url=url: call(url, "/health/ready").status == 200)
            bursts.measure("mapped, unkeyed", rows=2000)  # loads what the first record needs
            for case in CASES:
                events, seconds, used = bursts.measure(case)
                costs = " + ".join(f"{1e6 * one / events:.1f}" for one in used)
                print(f"{workers:7}  {case:15} {events / seconds:9,.0f}  {costs}", flush=True)
        status = deployment.status()
        print(f"skipped {dict(status.skipped)}, copied {status.copied}")


if __name__ == "__main__":
    main()
