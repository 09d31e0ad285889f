"""The long chaos run, on simulated events: `python -m benchmarks.chaos`."""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests import chaos
from tests.cluster import Cluster
from tests.deployment import Deployment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=700_000, help="impressions")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainers", type=int, default=1, help="and one more stands by")
    parser.add_argument("--keep", type=Path, help="a folder for the logs and state")
    given = parser.parse_args()

    faults = chaos.random_faults(given.faults, given.seed, given.trainers)
    started = time.monotonic()
    print(f"faults: {dict(Counter(fault.kind for fault in faults))}", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster((folder := given.keep or Path(scratch)) / "kafka") as cluster,
        closing(Deployment(cluster.address, "", folder, partitions=8)) as deployment,
    ):
        deployment.common |= {"window": "10s", "settle": "2s", "commit_interval": "1s"}
        deployment.common |= {"publish_interval": "1s", "checkpoint_interval": "5s"}
        deployment.common["trainers"] = given.trainers
        outcome = chaos.run(deployment, cluster, given.rows, faults, seed=given.seed, calm_s=5)
    print(f"{outcome.events:,} simulated events, {outcome.resent:,} of them sent twice")
    print(f"learned exactly {outcome.status.learned}")
    print(f"the sequences of all {outcome.users:,} users equal an undisturbed run's")
    print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
