"""Open-loop load: every event is sent at its own time, whatever has become of those before it."""

import http.client
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from benchmarks import cluster
from benchmarks.traffic import Traffic
from freshrank.messages import Ranking
from freshrank.streams.kafka.names import Topics

CLICK_SHARE, DISLIKE_SHARE = 0.25, 0.01  # of all events
SHOWN_SHARE = 1 - CLICK_SHARE - DISLIKE_SHARE
FEEDBACK_DELAY_MS = 2000
REQUESTS_PER_S, CANDIDATES = 20, 100
_GRACE_S = 5  # for the last lists to arrive


class Played(NamedTuple):
    messages: pl.DataFrame  # a message's `ts` is when it was due to be sent
    lists: pl.DataFrame  # with the time at which each was `read`
    requests: pl.DataFrame  # `ts` and `delay`

    def freshness_ms(self, topic: str, since_ms: int) -> np.ndarray:
        """Until the first list that covers each event was read; infinite if none was."""
        until_ms = self.messages.filter(topic="impressions")["ts"].max()  # while the load is whole
        sent = self.messages.filter(pl.col("ts").is_between(since_ms, until_ms), topic=topic)
        answered = sent.join_asof(
            self.lists.sort("as_of", "read"),
            left_on="ts",
            right_on="as_of",
            by="key",
            strategy="forward",
            check_sortedness=False,
        )
        delay = pl.col("read") - pl.col("ts")
        if topic == "dislikes":  # `as_of` alone could be owed to a later click
            delay = pl.when(~pl.col("items").list.contains(pl.col("item"))).then(delay)
        return answered.select(delay.fill_null(np.inf)).to_series().to_numpy()


class Player:
    """Plays on through one traffic, at any pace."""

    def __init__(self, address: str, topics: Topics, traffic: Traffic) -> None:
        self.shown = 0  # impressions sent
        self._address, self._topics, self._traffic = address, topics, traffic
        self._producer = cluster.producer_for(address, **{"linger.ms": 0})

    def send_past(self, impressions: int) -> None:
        """At once, as traffic that has just ended."""
        seconds = impressions / self._traffic.impressions_per_s
        start_ms = int(1000 * (time.time() - seconds - 10))
        messages = self._next(impressions, self._traffic.impressions_per_s, start_ms)
        cluster.send(self._producer, self._topics.prefix, messages)

    def play(self, events_per_s: int, seconds: int, url: str | None) -> Played:
        """With a `url`, also ask it to rank candidates."""
        pace, start_ms = events_per_s * SHOWN_SHARE, int(1000 * time.time()) + 1500
        messages = self._next(int(pace * seconds), pace, start_ms)
        end_ms = start_ms + 1000 * seconds  # feedback alone goes on beyond it
        with ThreadPoolExecutor() as threads:
            lists = threads.submit(self._read_lists, end_ms / 1000 + _GRACE_S)
            requests = threads.submit(list, self._ask(url, start_ms, end_ms) if url else ())
            for ts, topic, key, value in messages.select("ts", "topic", "key", "value").iter_rows():
                _sleep_until(ts)
                self._producer.produce(self._topics.prefix + topic, value, key)
                self._producer.poll(0)
        asked = pl.DataFrame(requests.result(), ["ts", "delay"], orient="row")
        return Played(messages, lists.result(), asked)

    def _next(self, impressions: int, per_s: float, start_ms: int) -> pl.DataFrame:
        log = self._traffic.log.slice(self.shown, impressions)
        assert len(log) == impressions, "the traffic has run out"
        elapsed = (pl.col("ts") - pl.col("ts").first()) * self._traffic.impressions_per_s / per_s
        log = log.with_columns(ts=start_ms + elapsed.cast(pl.Int64))
        first, self.shown = self.shown, self.shown + impressions
        return cluster.messages_of(log, FEEDBACK_DELAY_MS, first)

    def _read_lists(self, until: float) -> pl.DataFrame:
        consumer = cluster.consumer_for(self._address, self._topics.scores)
        found = []
        with closing(consumer):
            while time.time() < until:
                if (record := consumer.poll(0.1)) is not None:
                    found.append((1000 * time.time(), record.value()))
        rows = []
        for read, value in found:
            one = msgspec.json.decode(value, type=Ranking)
            rows.append((read, one.user, one.as_of, one.model_version, [i.item for i in one.items]))
        schema = {"read": float, "key": str, "as_of": int, "version": int, "items": list[str]}
        return pl.DataFrame(rows, schema, orient="row")

    def _ask(self, url: str, start_ms: int, end_ms: int) -> Iterator[tuple[int, float]]:
        random, log = np.random.default_rng(start_ms), self._traffic.log
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            for ts in range(start_ms, end_ms, 1000 // REQUESTS_PER_S):
                rows = log.slice(int(random.integers(len(log) - 1000)), 1000)
                items = list(dict.fromkeys(rows["item"]))[:CANDIDATES]
                body = msgspec.json.encode({"user": rows["user"][0], "items": items})
                _sleep_until(ts)
                connection.request("POST", "/rank", body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                response.read()
                yield ts, 1000 * time.time() - ts if response.status == 200 else np.inf


def _sleep_until(ts_ms: int) -> None:
    if (wait_s := ts_ms / 1000 - time.time()) > 0:
        time.sleep(wait_s)
