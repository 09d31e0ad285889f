"""Several trainers on one model drain the same waiting examples, through the real broker.

    FRESHRANK_DATA=... python -m benchmarks.trainers kuairand movielens feed

A worker joins the log and is stopped. For each number of trainers the broker starts from a copy of
that state, with learning paused until all have come. The times run from `resume` until a report
says that all is learned, so they include the publishing and the checkpoints. The settings are the
defaults, but for a window of 10 s. `feed` and `single` are simulated.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.cluster import PARTITIONS, consumer_for, cpu_seconds, trainer_reports
from benchmarks.real_logs import read_folder
from benchmarks.rounds import print_rows
from benchmarks.traffic import FEED, Traffic
from freshrank.config import load_settings
from freshrank.inputs.send import send_log
from freshrank.localkafka.broker import Broker, free_port
from freshrank.streams.admin.commands import set_paused
from freshrank.streams.topics.control import Control
from tests.deployment import Deployment

SIMULATED = {"feed": replace(FEED, has_actions=False), "single": Traffic(300_000)}
WINDOW_S = 10


class Drain(NamedTuple):
    elapsed_s: float
    cpu_s: list[float]  # the leader's first
    log_loss: float
    shares: str  # the partitions of each trainer at the end


@contextmanager
def deployed(folder: Path, port: int, settings: dict[str, object]) -> Iterator[Deployment]:
    with (
        Broker(folder / "kafka", port) as broker,
        closing(Deployment(broker.address, "", folder, PARTITIONS)) as deployment,
    ):
        deployment.common = {"kafka": broker.address, "http_port": 0, **settings}
        yield deployment


def join(deployment: Deployment, log: Path, rows: int) -> None:
    """Leave all of the log's examples waiting."""
    send_log(deployment.client, *read_folder(log))
    deployment.start("worker", role="worker", model="ftrl", learned_retrieval=False)
    deployment.wait_for(lambda: "Worker ready" in deployment.log("worker"))
    deployment.wait_for(lambda: not deployment.status().lag)
    time.sleep(WINDOW_S + 6)  # in which silence closes the last windows
    deployment.stop_cleanly("worker")
    set_paused(deployment.settings, True)
    print(f"{rows:,} impressions are waiting", file=sys.stderr)


def drain(deployment: Deployment, trainers: int, rows: int) -> Drain:
    names = [f"trainer-{number}" for number in range(trainers)]
    for name in names:
        deployment.start(name, role="trainer", trainers=trainers)
    leader = deployment.wait_for(
        lambda: next((name for name in names if "Trainer ready" in deployment.log(name)), None)
    )
    deployment.wait_for(lambda: trainers == 1 or "share the work." in deployment.log(leader))
    pids = [deployment.processes[one].pid for one in sorted(names, key=lambda one: one != leader)]

    with closing(consumer_for(deployment.settings.kafka, deployment.topics.control)) as consumer:
        consumer.poll(1)
        control, before, began = Control(), list(map(cpu_seconds, pids)), time.monotonic()
        set_paused(deployment.settings, False)
        while not control.trainer or control.trainer.tally.learned.impressions < rows:
            deployment.check_alive()
            list(trainer_reports(consumer, control, 0.05))
        elapsed_s = time.monotonic() - began
        cpu_s = [cpu_seconds(pid) - then for pid, then in zip(pids, before, strict=True)]
    tally = control.trainer.tally
    assert (tally.learned.impressions, control.trainer.trainers) == (rows, trainers)
    shares = ["all", *re.findall(r"The trainers have (.+) partitions", deployment.log(leader))][-1]
    return Drain(elapsed_s, cpu_s, tally.summed_log_loss / tally.predictions, shares)


def compare(name: str, settings: dict[str, object], counts: list[int], folder: Path) -> list[list]:
    simulated = SIMULATED.get(name)
    log = simulated.write(folder / "log") if simulated else Path(os.environ["FRESHRANK_DATA"], name)
    rows, port = (log / "log.csv").read_bytes().count(b"\n") - 1, free_port()
    (joined := folder / "joined").mkdir()
    with deployed(joined, port, settings) as deployment:
        join(deployment, log, rows)
    table, first = [], None
    for count in counts:
        shutil.copytree(joined / "kafka", (own := folder / "drained") / "kafka")
        apart = {"unirec_apart": False} if count == 1 else {}
        with deployed(own, port, settings | apart) as deployment:
            found = drain(deployment, count, rows)
        shutil.rmtree(own)
        first = first or found
        each = ", ".join(f"{one / first.cpu_s[0]:.0%}" for one in found.cpu_s)
        times = f"{found.elapsed_s:.1f}", f"{first.elapsed_s / found.elapsed_s:.2f}"
        cpu = f"{found.cpu_s[0]:.1f}", each
        table.append([f"{name}, {count}", found.shares, f"{found.log_loss:.4f}", *times, *cpu])
        print(*table[-1], sep="; ", file=sys.stderr)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", choices=["kuairand", "movielens", *SIMULATED])
    parser.add_argument("--trainers", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--model", default=load_settings().model)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-unirec", action="store_true")
    parser.add_argument("--unirec-apart", action="store_true")
    given = parser.parse_args()
    settings = {"model": given.model, "device": given.device, "window": f"{WINDOW_S}s"}
    settings |= {"learned_retrieval": not given.no_unirec, "unirec_apart": given.unirec_apart}
    header = ["Trainers", "Partitions of each", "Log-loss", "Elapsed s", "Times as fast"]
    header += ["Leader's CPU s", "CPU of each"]
    for name in given.logs:
        with tempfile.TemporaryDirectory() as scratch:
            print_rows(header, compare(name, settings, given.trainers, Path(scratch)))


if __name__ == "__main__":
    main()
