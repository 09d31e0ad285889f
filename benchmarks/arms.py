"""Arms, on simulated events.

    python -m benchmarks.arms promotion [--rows 72000] [--keep FOLDER]
    python -m benchmarks.arms shadow [--seconds 60]

`promotion` changes the model of a live deployment on the real broker, through kills, and checks the
result. `shadow` gives the CPU time that a shadow `ftrl` adds beside the default models. Two
trainers take turns at each second of the same traffic. Each learns it, passes a version through its
gate, encodes it, and saves a checkpoint every 30 s. A worker's replica then loads that version and
makes 100 lists. Reading from Kafka, which a shadow does not change, is left out.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from benchmarks.rounds import print_rows
from benchmarks.traffic import FEEDBACK_DELAY_MS, Traffic
from freshrank import Learner
from freshrank.config import Settings, load_settings
from freshrank.core.serving.arms import Arms
from freshrank.core.training import checkpoint
from freshrank.core.training.gates import Gates
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.localkafka.broker import Broker, free_port
from freshrank.schema.examples import Examples
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.topics.versions import encode_version
from freshrank.streams.trainer import versioning
from tests import promotion
from tests.deployment import Deployment

WINDOW = f"{FEEDBACK_DELAY_MS}ms"
UNTIMED_S = 15  # in which the first windows close, and all kernels are loaded


class Side:
    """A trainer and a worker's replica, with the CPU seconds that each has taken."""

    def __init__(self, settings: Settings, shell: Embedded, folder: str) -> None:
        self.cpu_s: Counter[str] = Counter()
        self.rows: dict[str, bytes] = {}  # of the last version
        self._shell, self._file = shell, f"{folder}/checkpoint"
        self.trainer = Trainer(settings, shell.catalogue)
        self._gates = Gates(self.trainer)
        self._versions = versioning.VersionMaker(self.trainer, self._gates)
        self._report = TrainerReport(0, 0, self.trainer.bundle.fingerprint)
        self._replica = Replica(settings)
        self._arms = Arms(self._replica.bundle, shell.catalogue)

    def take(self, second: int, examples: Examples, users: list[str]) -> None:
        trainer, report, chunks = self.trainer, self._report, []
        with self._timing("trainer"):
            trainer.learn(examples)
            if second % 5 == 0:
                trainer.flush()
            versioning.prepare(trainer, self._gates, report, None)
            version = self._versions.next(report.lineup, whole=not second)
            if version:
                report.lineup, chunks = version.lineup, encode_version(version)
            if second % 30 == 29:
                checkpoint.save(trainer, self._file)
        self.rows = {name: raw.tobytes() for name, raw in version.rows.items()} if version else {}
        features = self._shell.partition.serving_features(users)
        with self._timing("worker"):
            self._replica.read(SimpleNamespace(topic="models", value=chunk) for chunk in chunks)
            self._arms.catch_up()
            self._arms.rank(users, features)

    @contextmanager
    def _timing(self, role: str) -> Iterator[None]:
        started = time.process_time()
        yield
        self.cpu_s[role] += time.process_time() - started


def shadow_cost(per_s: int, seconds: int) -> list[str]:
    traffic = Traffic(impressions=per_s * (seconds + UNTIMED_S), impressions_per_s=per_s)
    with (
        Learner(model="ftrl", learned_retrieval=False, window=WINDOW) as learner,
        tempfile.TemporaryDirectory() as folder,
    ):
        shell = learner.shell
        with patch.object(shell.trainer, "learn", wraps=shell.trainer.learn) as learn:
            learner.learn(traffic.log, items=traffic.items, users=traffic.users)
        examples = Examples.merged([call.args[0] for call in learn.call_args_list])
        times = examples.steps["at"]
        edges = np.searchsorted(times, times[0] + 1000 * np.arange(seconds + UNTIMED_S + 1))

        arms = {}, {"shadow": {"model": "ftrl"}}
        sides = [Side(load_settings(window=WINDOW, arms=own), shell, folder) for own in arms]
        for second in range(seconds + UNTIMED_S):
            users = traffic.log["user"].slice(second * per_s, 100).cast(str).to_list()
            for side in sides[:: 1 if second % 2 else -1]:
                if second == UNTIMED_S:
                    side.cpu_s.clear()
                side.take(second, examples.between(*edges[second : second + 2]), users)
            assert sides[0].rows == sides[1].rows, "the shadow has changed what workers get"
    assert sides[1].trainer.roster.ranker("shadow").learned > per_s * seconds * 0.9
    row = [f"{per_s:,}"]
    for role in "trainer", "worker":
        alone, beside = (side.cpu_s[role] for side in sides)
        row += f"{alone:.1f} and {beside:.1f}", f"{beside / alone - 1:+.0%}"
    return row


def promote(rows: int, keep: Path | None) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker((folder := keep or Path(scratch)) / "kafka", free_port()) as broker,
        closing(Deployment(broker.address, "", folder, partitions=8)) as deployment,
    ):
        deployment.common |= {"publish_interval": "1s", "commit_interval": "1s"}
        deployment.common |= {"session_timeout": "10s", "learned_retrieval": True}
        outcome = promotion.run(deployment, rows, per_s=1000, to_the_top=True)
    print(f"{outcome.events:,} simulated events of {outcome.users:,} users")
    print(f"impressions by arm, exact as are clicks and dislikes: {outcome.impressions}")
    print("every user's sequences equal an undisturbed run's, and no last list holds a dislike")
    print(f"lists by arm, from {outcome.versions} versions: {outcome.lists}")
    learned = outcome.learned_when_first_served
    print(f"b first served after {learned:,} labels, with a warm-up of {outcome.warm_up:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["promotion", "shadow"])
    parser.add_argument("--rows", type=int, default=72_000, help="impressions, for promotion")
    parser.add_argument("--keep", type=Path, help="a folder for the logs and state")
    parser.add_argument("--seconds", type=int, default=60, help="of traffic, for shadow")
    given = parser.parse_args()
    if given.what == "promotion":
        promote(given.rows, given.keep)
    else:
        header = ["Trainer's CPU seconds, without and with", "Added", "A worker's", "Added"]
        rows = [shadow_cost(per_s, given.seconds) for per_s in (100, 1400)]
        print_rows(["Impressions a second", *header], rows)


if __name__ == "__main__":
    main()
