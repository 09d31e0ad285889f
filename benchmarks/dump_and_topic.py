"""RankLens as Metarank publishes it: replayed as a file, and mapped as a topic on the real broker.

    FRESHRANK_DATA=... python -m benchmarks.dump_and_topic [--model MODEL]

Each line of the file becomes one record with no key, before the deployment starts. It fails
unless both learn the same counts, with log-losses within 0.002 of each other.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from benchmarks.cluster import PARTITIONS, local_broker
from freshrank.config import load_settings
from freshrank.core.training.progress import Learned
from tests.deployment import Deployment
from tests.foreign import create, produce

TOPIC, TOLERANCE = "metarank.events", 0.002


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_settings().model)
    parser.add_argument("--window", default="10s")
    chosen = vars(parser.parse_args()) | {"learned_retrieval": False}
    dump = Path(os.environ["FRESHRANK_DATA"], "ranklens/as-published/events.jsonl.gz").resolve()

    with tempfile.TemporaryDirectory() as scratch, local_broker() as address, chdir(scratch):
        with closing(Deployment(address, "", Path(scratch), PARTITIONS)) as deployment:
            deployment.common = chosen  # otherwise, the defaults
            done = deployment.command("replay", dump, "--format", "metarank", "--json")
            assert not done.returncode, done.stderr
        replayed = json.loads(done.stdout)

        Path("freshrank.toml").write_text(f'[sources]\npreset = "metarank"\ntopic = "{TOPIC}"')
        with closing(Deployment(address, "", Path(scratch), PARTITIONS)) as deployment:
            deployment.common = chosen | {"kafka": address, "http_port": 0}
            create(deployment.settings, {TOPIC: 3})
            with gzip.open(dump) as lines:
                produce(address, ((TOPIC, None, line) for line in lines))
            deployment.start()
            status = deployment.wait_until(Learned(**replayed["learned"]))

    assert status.overall_log_loss is not None
    losses = replayed["click"]["log_loss"], status.overall_log_loss
    shares = replayed["items_with_attributes"], status.items_with_attributes
    print(f"{chosen['model']}: both learned exactly {status.learned}")
    print(f"{sum(status.skipped.values())} skipped and {status.dead_letters} dead letters on Kafka")
    for name, loss, share in zip(("file", "topic"), losses, shares, strict=True):
        print(f"{name:6} log-loss {loss:.4f}, {share:.1%} of the shown items with attributes")
    if abs(losses[0] - losses[1]) > TOLERANCE:
        sys.exit(f"The log-losses differ by over {TOLERANCE}.")


if __name__ == "__main__":
    main()
