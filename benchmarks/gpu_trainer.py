"""A trainer on a GPU behind Kafka, beside one on the CPU. Each has a worker on the CPU.

    python -m benchmarks.gpu_trainer

Each trainer learns the same simulated traffic. It is killed with events in flight and resumes from
its checkpoint, and is later killed again and loses its folder. The counts must stay exact, and the
worker must rank unseen impressions as well as the CPU's does. The exit status is 1 if not.
With `--trainers`, so many share that work. Then one of each kind drains a backlog,
as in `benchmarks.throughput`.
"""

import argparse
import json
import math
import shutil
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks import cluster, throughput
from benchmarks.rounds import interleave, print_rows, print_table
from benchmarks.traffic import Traffic
from freshrank.kernels.columns import Array
from freshrank.streams.topics.control import read_control
from tests.deployment import Deployment
from tests.simulated_log import totals

ROLES = ["worker", "trainer"]
# The last windows close by the wall clock, and a killed trainer is missed after its session.
TIMERS = {"window": "3s", "checkpoint_interval": "2s", "session_timeout": "6s"}
_UNSEEN, _IDS, _FEEDBACK_DELAY_MS = 2000, 1000, 500
_LEAST_AUC, _AUC_MARGIN, _GREATEST_SHIFT = 0.6, 0.01, 0.01


class Survival(NamedTuple):
    events: int
    auc: float  # of the worker's `p_click`, on impressions that were never sent
    shift: float  # the mean change in it, from before the folder was lost to after
    dropped_updates: int

    def row(self, best_auc: float) -> list[str]:
        ranks_well = self.auc > max(best_auc - _AUC_MARGIN, _LEAST_AUC)
        passed = ranks_well and self.shift < _GREATEST_SHIFT and not self.dropped_updates
        figures = f"{self.events:,}", f"{self.auc:.4f}", f"{self.shift:.1e}"
        return [*figures, str(self.dropped_updates), "ok" if passed else "FAILED"]


def survive(address: str, traffic: Traffic, trainers: int, device: str) -> Survival:
    """Raises AssertionError unless every event is learned exactly once."""
    log, unseen = traffic.log.head(-_UNSEEN), traffic.log.tail(_UNSEEN)
    third, producer = math.ceil(log.height / 3), cluster.producer_for(address)
    followers = [f"follower-{number}" for number in range(1, trainers)]
    with cluster.deployment_on(address, device=device, trainers=trainers, **TIMERS) as deployment:

        def send(part: int) -> pl.DataFrame:
            """Returns all that has been sent."""
            rows = log.slice(part * third, third)
            messages = cluster.messages_of(rows, _FEEDBACK_DELAY_MS, part * third)
            cluster.send(producer, deployment.topics.prefix, messages)
            return log.head((part + 1) * third)

        cluster.send_attributes(deployment, traffic)
        cluster.start_roles(deployment, ROLES)
        _start_followers(deployment, followers)
        send(0)
        deployment.wait_for(partial(_has_trained_checkpoint, deployment))
        sent = send(1)
        _restart(deployment, followers, keeps_folder=True)
        deployment.wait_until_learned(*totals(sent))

        before = _predictions(deployment, unseen)
        _restart(deployment, followers, keeps_folder=False)
        shift = float(np.abs(_predictions(deployment, unseen) - before).mean())

        status = deployment.wait_until_learned(*totals(send(2)))
        assert not any(status.skipped.values()) and not status.dead_letters, status
        auc = roc_auc_score(unseen["click"], _predictions(deployment, unseen))
        print(f"The {device} trainer's log:\n{deployment.log('trainer')}", file=sys.stderr)
        return Survival(status.learned.events, auc, shift, status.dropped_updates)


def _has_trained_checkpoint(deployment: Deployment) -> bool:
    report = read_control(deployment.settings).trainer
    return bool(report) and any(checkpoint.impressions for checkpoint in report.checkpoints)


def _start_followers(deployment: Deployment, followers: list[str]) -> None:
    """Returns once they share the work."""
    shared = deployment.log("trainer").count("trainers share the work")
    for name in followers:
        deployment.start(name, role="trainer")
    if followers:
        deployment.wait_for(
            lambda: deployment.log("trainer").count("trainers share the work") > shared
        )


def _restart(deployment: Deployment, followers: list[str], *, keeps_folder: bool) -> None:
    """Kills all trainers. Returns once they are back, with a version of their own."""
    for name in ["trainer", *followers]:
        deployment.kill(name)
    if not keeps_folder:
        shutil.rmtree(deployment.folder / "trainer")
    starts, version = (
        deployment.log("trainer").count("Trainer ready"),
        deployment.status().model_version,
    )
    deployment.start("trainer", role="trainer")
    deployment.wait_for(lambda: deployment.log("trainer").count("Trainer ready") > starts)
    deployment.wait_for(lambda: deployment.status().model_version > version)
    _start_followers(deployment, followers)


def _predictions(deployment: Deployment, rows: pl.DataFrame) -> Array:
    """The worker's `p_click` for each row, once it has the latest version; 0 if it is disliked."""
    url, version = deployment.url("worker"), deployment.status().model_version

    def rank(user: int, item: int, tab: int) -> dict:
        question = {"user": str(user), "items": [str(item)], "context": {"tab": tab}}
        with urlopen(f"{url}/rank", json.dumps(question).encode(), timeout=30) as answer:
            return json.load(answer)

    asked = rows.select("user", "item", "context.tab").rows()
    deployment.wait_for(lambda: rank(*asked[0])["model_version"] >= version)
    return np.array([sum(one["p_click"] for one in rank(*row)["items"]) for row in asked])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"], help="cpu needs no GPU")
    parser.add_argument("--impressions", type=int, default=60_000, help="of the check; 0 skips it")
    parser.add_argument("--trainers", type=int, default=1, help="of the check")
    parser.add_argument("--events", type=int, default=500_000, help="of each backlog")
    parser.add_argument("--rounds", type=int, default=3, help="of the backlogs; 0 skips them")
    given, rows = parser.parse_args(), []
    with cluster.local_broker() as address:
        if given.impressions:
            traffic = Traffic(given.impressions + _UNSEEN, _IDS, _IDS)
            with ThreadPoolExecutor() as pool:
                results = list(
                    pool.map(partial(survive, address, traffic, given.trainers), given.devices)
                )
            best_auc = max(result.auc for result in results)
            rows = [[d, *one.row(best_auc)] for d, one in zip(given.devices, results, strict=True)]
            header = ["Device", "Events, each learned once", "The worker's AUC"]
            print_rows([*header, "Shift after the loss", "Dropped updates", "Check"], rows)
        if given.rounds:
            backlog = address, throughput.traffic_for(given.events), given.events, ROLES
            details = {device: defaultdict(list) for device in given.devices}
            drains = {
                device: partial(throughput.drain, *backlog, {"device": device}, details[device])
                for device in given.devices
            }
            print_table("Events a second", interleave(drains, given.rounds), given.devices[-1])
            throughput.print_details(details)
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
