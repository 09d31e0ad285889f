"""How many times as fast as its input the changelog grows, today and on the released commit.

    python -m benchmarks.changelog [single] [contexts] [slates] [blocked] [--seconds 1500]

The traffic is simulated. A worker first drains an hour of it. Then each second's events are sent
once the last second's are committed, which gives the commits of a live pace in less time.
"""

import argparse
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from benchmarks import cluster
from benchmarks.rounds import print_rows
from freshrank.localkafka.broker import Broker, free_port
from freshrank.messages import Feedback
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.reports import now_ms
from tests import released
from tests.changelog import Traffic, at_once
from tests.deployment import Deployment
from tests.topics import configure

# Each case's traffic, and how many items each user has disliked before it.
CASES = {
    "single": (Traffic(users=10), 0),
    "contexts": (Traffic(users=10, has_contexts=True), 0),
    "slates": (Traffic(users=20, per_hour=120, slate=10, has_contexts=True), 0),
    "blocked": (Traffic(users=10), 2000),
}
SETTINGS = {"role": "worker", "window": "60s", "settle": "0s", "commit_interval": "10ms"}


def measure(broker: Broker, tree: Path, case: str, count: int) -> list[str]:
    (traffic, blocked), prefix = CASES[case], f"{case}{time.time_ns()}"
    start_ms = now_ms() - 1000 * (3600 + count)
    seconds, producer = traffic.seconds(start_ms), cluster.producer_for(broker.address)
    with (
        TemporaryDirectory() as scratch,
        closing(Deployment(broker.address, prefix, Path(scratch), partitions=1)) as deployment,
    ):
        settings, topics = deployment.settings, deployment.topics
        configure(settings, topics.changelog, {"min.compaction.lag.ms": 3_600_000})  # only growth

        def send(*messages: list) -> int:
            size = 0
            for topic, own in zip(
                (topics.impressions, topics.clicks, topics.dislikes), messages, strict=False
            ):
                for one in own:
                    producer.produce(topic, value := msgspec.json.encode(one), one.user)
                    size += len(value)
            assert producer.flush(120) == 0, "Kafka did not take every message"
            return size

        def on_disk() -> int:
            files = broker.data.glob(f"topics/{topics.changelog}-0/*.log")
            return sum(one.stat().st_size for one in files)

        users = [f"user-{number}" for number in range(traffic.users)]
        send([], [], [Feedback(u, f"spam-{n}", start_ms) for u in users for n in range(blocked)])
        send(*at_once(islice(seconds, 3600)))
        deployment.start("worker", released.program(tree), **SETTINGS)
        deployment.wait_for(lambda: (s := deployment.status()).users and not s.lag)

        input_bytes = plain_bytes = 0
        written = read(settings, topics.changelog, follow=True, from_start=False, timeout=60)
        disk_bytes = on_disk()
        for second in filter(any, islice(seconds, count)):
            input_bytes += send(*second)
            for record in written:
                plain_bytes += len(record.key) + len(record.value or b"")
                if b"progress" in record.key and record.value:  # it changes with any event
                    break
        written.close()
        ratios = (f"{one / input_bytes:,.1f}" for one in (plain_bytes, on_disk() - disk_bytes))
        return [f"{input_bytes:,}", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=int, default=1500, help="of live traffic")
    given = parser.parse_args()
    trees = {"0.1.0": released.check_out(), "Now": released.ROOT}
    with TemporaryDirectory() as scratch, Broker(Path(scratch), free_port()) as broker:
        rows = [
            [case, name, *measure(broker, tree, case, given.seconds)]
            for case in given.cases
            for name, tree in trees.items()
        ]
    header = ["Input bytes", "Keys and values", "On the broker's disk"]
    print_rows(["Traffic", "Release", *header], rows)


if __name__ == "__main__":
    main()
