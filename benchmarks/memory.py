"""Resident memory of `freshrank run` with the default settings: idle, and draining a backlog.

    python -m benchmarks.memory

The idle process has both roles and has had no event; it is measured 10 s after it is ready. The
backlog is simulated traffic, drained by a worker and a trainer. "Own" leaves out the pages of
libraries' files, which all processes share and the system can drop. Linux only.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import cluster
from benchmarks.rounds import print_rows
from benchmarks.throughput import traffic_for
from tests.deployment import PROGRAM, Deployment

_SETTLE_S = 10


def megabytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def rows_of(deployment: Deployment, state: str) -> list[list[str]]:
    rows = []
    for role, process in deployment.processes.items():
        held = [megabytes(process.pid, field) for field in ("VmRSS", "RssAnon", "VmHWM")]
        figures = *held, cluster.cpu_seconds(process.pid)
        rows.append([f"{role}, {state}", *(f"{figure:,.0f}" for figure in figures)])
    return rows


def idle(address: str, program: Sequence[str] = PROGRAM) -> list[list[str]]:
    with cluster.deployment_on(address) as deployment:
        cluster.start_roles(deployment, ["all"], program)
        time.sleep(_SETTLE_S)
        return rows_of(deployment, "idle")


def drain(address: str, events: int, ids: int, program: Sequence[str] = PROGRAM) -> list[list[str]]:
    traffic = traffic_for(events, ids)
    with cluster.deployment_on(address) as deployment:
        cluster.send_attributes(deployment, traffic)
        messages = cluster.messages_of(traffic.log)
        cluster.send(cluster.producer_for(address), deployment.topics.prefix, messages)
        cluster.start_roles(deployment, ["worker", "trainer"], program)
        while deployment.status().learned.events < events:
            deployment.check_alive()
            time.sleep(2)
        return rows_of(deployment, f"after {events:,} events")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=500_000, help="0 measures only the idle")
    parser.add_argument("--ids", type=int, default=100_000, help="users, and as many items")
    given = parser.parse_args()
    with cluster.local_broker() as address:
        rows = idle(address)
        rows += drain(address, given.events, given.ids) if given.events else []
    print_rows(["", "Resident MB", "Own MB", "Peak MB", "CPU s"], rows)


if __name__ == "__main__":
    main()
