"""A real log through the real broker, beside the embedded replay of the same log.

    FRESHRANK_DATA=... python -m benchmarks.backlog kuairand

The log is sent first. Two workers then drain it, and only afterwards does the trainer start.
"""

import argparse
import os
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.real_logs import read_folder
from freshrank.config import load_settings
from freshrank.inputs.send import send_log
from freshrank.localkafka.broker import Broker, free_port
from freshrank.replay.run import replay
from tests.deployment import Deployment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", choices=["kuairand", "movielens"])
    parser.add_argument("--model", default=load_settings().model)
    given = parser.parse_args()

    files = read_folder(Path(os.environ["FRESHRANK_DATA"]) / given.log)
    chosen = {"model": given.model, "window": "10s", "learned_retrieval": False}
    replayed = replay(load_settings(**chosen), *files)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(Path(scratch) / "kafka", free_port()) as broker,
        closing(Deployment(broker.address, "", Path(scratch), partitions=8)) as deployment,
    ):
        deployment.common = {"kafka": broker.address, **chosen}  # otherwise, the defaults
        send_log(deployment.client, *files)
        deployment.start("first", role="worker")
        deployment.start("second", role="worker")
        deployment.wait_for(lambda: not deployment.status().lag)
        deployment.start("trainer", role="trainer")
        learned = replayed.learned
        status = deployment.wait_until_learned(
            learned.impressions, learned.clicks, learned.dislikes
        )
    print(f"{given.log}, {given.model}: learned exactly {status.learned}")
    print(
        f"log-loss on Kafka {status.overall_log_loss:.4f}, embedded {replayed.click.log_loss:.4f}"
    )


if __name__ == "__main__":
    main()
