"""How soon the `scores` topic is fit to show again, on simulated traffic and the default models.

    python -m benchmarks.published removal | training | flood

`removal` takes one item out of every published list, and then another while the worker is killed
halfway. Those lists are copies of one that the worker made, with random items: ranking them all
would take minutes. `training` lets a worker drain a day of history alone, and then starts the
trainer; the second time, the worker is killed halfway through its new lists. `flood` times dislikes
while callers ask /rank without pause, and other events flow.
"""

import argparse
import http.client
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import confluent_kafka
import msgspec
import numpy as np

from benchmarks import cluster
from benchmarks.load import CANDIDATES, Player
from benchmarks.rounds import print_rows
from benchmarks.traffic import Traffic
from freshrank.messages import Ranking
from freshrank.schema.formats import MODELS
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.versions import ModelChunk
from tests.deployment import Deployment

_PATIENCE_S = 150
_DAY_S = 86_400


class Latest:
    """Each user's last record on `scores`, from when this was made."""

    def __init__(self, deployment: Deployment) -> None:
        self.values: dict[bytes, bytes] = {}
        self._deployment = deployment
        self._consumer = cluster.consumer_for(deployment.settings.kafka, deployment.topics.scores)
        self._consumer.poll(1)  # it finds the end

    def close(self) -> None:
        self._consumer.close()

    def read(self, wait_s: float = 0.05) -> list[bytes]:
        records = self._consumer.consume(5000, wait_s)
        self.values.update((record.key(), record.value()) for record in records)
        return [record.key() for record in records]

    def wait_until_all(
        self, users: set[bytes], is_fit: Callable[[bytes], bool], *, kill: bool = False
    ) -> float:
        """Return the seconds for which a killed worker was away."""
        unfit = {user for user in users if user not in self.values or not is_fit(self.values[user])}
        away_s, half, deadline = 0.0, len(unfit) // 2, time.monotonic() + _PATIENCE_S
        while unfit:
            assert time.monotonic() < deadline, f"{len(unfit):,} lists are still unfit"
            self._deployment.check_alive()
            for user in self.read():
                (unfit.discard if is_fit(self.values[user]) else unfit.add)(user)
            if kill and not away_s and len(unfit) <= half:
                away_s = kill_and_restart(self._deployment)
        return away_s


def kill_and_restart(deployment: Deployment) -> float:
    started, before = time.monotonic(), deployment.log("worker").count("Worker ready")
    deployment.kill("worker")
    deployment.start("worker", role="worker")
    deployment.wait_for(lambda: deployment.log("worker").count("Worker ready") > before)
    return time.monotonic() - started


def wait_until_idle(deployment: Deployment, name: str = "worker") -> None:
    pid, last = deployment.processes[name].pid, -np.inf
    while (used := cluster.cpu_seconds(pid)) - last > 0.3:
        last = used
        time.sleep(2)


def start_trained(deployment: Deployment, traffic: Traffic, roles: list[str]) -> None:
    cluster.send_attributes(deployment, traffic)
    cluster.start_roles(deployment, roles)
    Player(deployment.settings.kafka, deployment.topics, traffic).send_past(traffic.impressions)
    deployment.wait_for(lambda: deployment.status().learned.impressions == traffic.impressions)
    wait_until_idle(deployment, roles[0])


def removal(address: str, users: int) -> None:
    traffic, doomed, rows = Traffic(2000, users, 10_000), ["0", "1"], []
    with (
        cluster.deployment_on(address, window="5s", list_refresh_rate=0) as own,
        closing(Latest(own)) as latest,
    ):
        start_trained(own, traffic, ["worker", "trainer"])
        while latest.read(1):
            pass
        lists = [msgspec.json.decode(value, type=Ranking) for value in latest.values.values()]
        clickers = set(latest.values)
        model = max(lists, key=lambda one: one.model_version)
        random, producer, sent = np.random.default_rng(0), cluster.producer_for(address), {}
        for user in map(str, range(users)):
            others = 2 + random.choice(traffic.item_count - 2, len(model.items) - 2, replace=False)
            names = [*doomed, *map(str, others)]
            pairs = zip(model.items, names, strict=True)
            items = [msgspec.structs.replace(entry, item=name) for entry, name in pairs]
            copy = msgspec.structs.replace(model, user=user, items=items)
            producer.produce(own.topics.scores, msgspec.json.encode(copy), user)
            sent[user.encode()] = names
        assert producer.flush(120) == 0, "Kafka did not take every message"
        while latest.read(1):
            pass
        for item, kill in zip(doomed, (False, True), strict=True):
            wait_until_idle(own)
            started, entry = time.monotonic(), f'"item":"{item}"'.encode()
            own.client.remove_item(item)
            own.client.flush()
            away_s = latest.wait_until_all(set(sent), lambda v, e=entry: e not in v, kill=kill)
            name = "kill -9 halfway" if kill else "undisturbed"
            rows.append([name, f"{time.monotonic() - started:.1f}", f"{away_s:.1f}"])
        for user in sent.keys() - clickers:  # whose copies may have held an item that they clicked
            names = sent[user]
            kept = msgspec.json.decode(latest.values[user], type=Ranking).items
            assert [entry.item for entry in kept] == names[2:], f"the list of {user} is wrong"
    print_rows([f"An item out of {users:,} lists", "Seconds", "Of those, restarting"], rows)


def training(address: str, users: int) -> None:
    rows = []
    for kill in (False, True):
        traffic = Traffic(5 * users, users, 10_000, impressions_per_s=5 * users / _DAY_S)
        active = {str(user).encode() for user in traffic.log["user"]}
        with (
            cluster.deployment_on(address, window="5s") as own,
            closing(Latest(own)) as latest,
            closing(cluster.consumer_for(address, own.topics.models)) as models,
        ):
            cluster.send_attributes(own, traffic)
            Player(address, own.topics, traffic).send_past(traffic.impressions)
            own.start("worker", role="worker")
            latest.wait_until_all(active, lambda _: True)
            own.start("trainer", role="trainer")
            own.wait_for(lambda o=own, t=traffic: o.status().learned.impressions == t.impressions)
            started, outdates, away_s, finished = time.monotonic(), 0, 0.0, None
            while (newest := _outdates(models, 3 if outdates else 0.2)) > outdates or not outdates:
                if outdates := newest:
                    dying = kill and not away_s
                    away_s += latest.wait_until_all(active, _at_least(outdates), kill=dying)
                    finished = time.monotonic()
            name = "kill -9 halfway" if kill else "undisturbed"
            rows.append([name, f"{finished - started:.1f}", f"{away_s:.1f}"])
    heading = f"Trained lists for {len(active):,} users"
    print_rows([heading, "Seconds after catching up", "Of those, restarting"], rows)


def _outdates(models: confluent_kafka.Consumer, wait_s: float) -> int:
    records = models.consume(100_000, wait_s)
    return max(
        (MODELS.decode(r.value(), ModelChunk, "models").outdates for r in records), default=0
    )


def _at_least(version: int) -> Callable[[bytes], bool]:
    return lambda value: int(value.rpartition(b'"model_version":')[2].split(b",")[0]) >= version


def ask(connection: http.client.HTTPConnection, user: str, items: list[str]) -> bytes:
    body = msgspec.json.encode({"user": user, "items": items})
    connection.request("POST", "/rank", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def call_without_pause(url: str, users: int, seconds: float) -> int:
    random, until, answers = np.random.default_rng(), time.monotonic() + seconds, 0
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        while time.monotonic() < until:
            items = random.integers(10_000, size=CANDIDATES).astype(str).tolist()
            ask(connection, str(random.integers(users)), items)
            answers += 1
    return answers


def crowd(url: str, users: int, seconds: float, callers: int) -> int:
    with ThreadPoolExecutor(max(callers, 1)) as threads:
        calls = [threads.submit(call_without_pause, url, users, seconds) for _ in range(callers)]
    return sum(call.result() for call in calls)


def play(address: str, topics: Topics, users: int, per_s: int, seconds: int, part: int) -> None:
    """Each `part` has its own events."""
    player = Player(
        address, topics, Traffic(5 * users + (part + 1) * per_s * seconds, users, 10_000)
    )
    player.shown = 5 * users + part * per_s * seconds
    player.play(per_s, seconds, None)


def time_dislikes(own: Deployment, latest: Latest, url: str, seconds: float) -> np.ndarray:
    """Each is of the first item in a list. A row has the milliseconds to /rank and to the list."""
    producer = cluster.producer_for(own.settings.kafka, **{"linger.ms": 0})
    random, users, delays = np.random.default_rng(0), sorted(latest.values), []
    connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def dropped_at(user: str, item: str) -> float:
        while b'"disliked"' not in ask(connection, user, [item]):
            time.sleep(0.005)
        return time.monotonic()

    until = time.monotonic() + seconds
    with closing(connection), ThreadPoolExecutor(1) as thread:
        while time.monotonic() < until:
            time.sleep(random.uniform(0, 0.1))
            key = users[random.integers(len(users))]
            user, item = key.decode(), msgspec.json.decode(latest.values[key])["items"][0]["item"]
            sent = time.monotonic()
            producer.produce(
                own.topics.dislikes, msgspec.json.encode({"user": user, "item": item}), key
            )
            dropped = thread.submit(dropped_at, user, item)
            while f'"item":"{item}"'.encode() in latest.values[key]:
                assert time.monotonic() < sent + _PATIENCE_S, "a dislike never reached its list"
                latest.read(0.002)
            listed = time.monotonic()
            delays.append((dropped.result() - sent, listed - sent))
    return 1000 * np.array(delays)


def flood(address: str, users: int, seconds: int, events_per_s: int, roles: list[str]) -> None:
    traffic, rows = Traffic(5 * users, users, 10_000), []
    with (
        cluster.deployment_on(address, window="5s") as own,
        closing(Latest(own)) as latest,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        start_trained(own, traffic, roles)
        url = own.url(roles[0])
        while len(latest.read(1)) > 2 * own.settings.list_refresh_rate:
            pass
        for callers in (0, 8):
            answers = pool.apply_async(crowd, (url, users, seconds + 2, callers))
            flow = pool.apply_async(
                play, (address, own.topics, users, events_per_s, seconds, callers)
            )
            time.sleep(1)
            delays = time_dislikes(own, latest, url, seconds)
            figures = np.quantile(delays, [0.5, 0.99], axis=0, method="higher").T
            rate = f"{answers.get() / (seconds + 2):,.0f}"
            flow.get()
            rows.append([callers, rate, len(delays), *(f"{a:.0f} / {b:.0f}" for a, b in figures)])
    heading = [
        "Callers",
        "Answers a second",
        "Dislikes",
        "To /rank, p50 / p99 in ms",
        "To its list",
    ]
    print_rows(heading, [list(map(str, row)) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["removal", "training", "flood"])
    parser.add_argument("--users", type=int, help="by default 100,000, 10,000 and 2,000")
    parser.add_argument("--seconds", type=int, default=40, help="of each half of `flood`")
    parser.add_argument("--events", type=int, default=200, help="a second, in `flood`")
    parser.add_argument("--roles", nargs="+", default=["worker", "trainer"], help="in `flood`")
    given = parser.parse_args()
    with cluster.local_broker() as address:
        if given.what == "removal":
            removal(address, given.users or 100_000)
        elif given.what == "training":
            training(address, given.users or 10_000)
        else:
            flood(address, given.users or 2000, given.seconds, given.events, given.roles)


if __name__ == "__main__":
    main()
