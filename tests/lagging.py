"""A simulated live feed on the broker, whose clicks fall five windows behind and then catch up."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Ragged, concat, take
from freshrank.schema.examples import Step
from freshrank.schema.features import Batch
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics import wire
from freshrank.streams.topics.replica import Replica
from tests.delayed import live_feed

# In windows: clicks stop, come five behind, and at last all that are owed come at once.
FALLS_AT, BEHIND, CATCHES_UP_AT, ENDS_AT = 4, 5, 13, 16
_PROBES = 1000


class Outcome(NamedTuple):
    status: object
    longest_wait_ms: int
    ratios: list[float]  # mean p_click over the click rate, of each version from the third window


def run(deployment, settings, per_s, rate):
    """`settings` are those of the running deployment. The counts must come out exact."""
    window_ms, log = (
        int(settings.window),
        live_feed(ENDS_AT * settings.window / 60_000, per_s, rate),
    )
    shown_at = log["ts"].to_numpy() - log["ts"][0]
    delay = np.random.default_rng(1).exponential(window_ms / 8, log.height)
    clicked_at = shown_at + np.minimum(delay, 0.9 * window_ms).astype(int)
    is_behind = (clicked_at > FALLS_AT * window_ms) & (clicked_at < CATCHES_UP_AT * window_ms)
    late_at = np.minimum(clicked_at + BEHIND * window_ms, CATCHES_UP_AT * window_ms)
    sent_at = np.where(is_behind, late_at, clicked_at)
    clicks = np.flatnonzero(log["click"])
    sends = sorted(
        [(at, False, at, row) for row, at in enumerate(shown_at.tolist())]
        + [(int(sent_at[row]), True, int(clicked_at[row]), row) for row in clicks.tolist()]
    )

    users, items, done = log["user"].to_list(), log["item"].to_list(), Event()
    start_ms = int(1000 * time.time())
    with ThreadPoolExecutor(3) as pool:
        watches = [
            pool.submit(_follow, deployment, topic, done) for topic in ("models", "examples")
        ]
        waits = pool.submit(_longest_wait_ms, deployment, done)
        try:
            for at, is_click, ts, row in sends:
                time.sleep(max((start_ms + at) / 1000 - time.time(), 0))
                send = deployment.client.click if is_click else deployment.client.impression
                fields = {"impression": row} if is_click else {"id": row}
                send(users[row], items[row], ts=start_ms + ts, **fields)
            status = deployment.wait_until_learned(log.height, len(clicks))
        finally:
            done.set()
    models, examples = (watch.result() for watch in watches)
    means = _mean_p_clicks(settings, models, examples, start_ms + 3 * window_ms)
    return Outcome(status, waits.result(), [mean / log["click"].mean() for mean in means])


def _follow(deployment, role, done):
    """Both topics are trimmed as the trainer goes, so they are read meanwhile."""
    records, topic = {}, getattr(deployment.topics, role)
    while not done.is_set():
        with closing(read(deployment.settings, topic, follow=True, timeout=5)) as following:
            records.update(((one.partition, one.offset), one) for one in following)
    return list(records.values())


def _longest_wait_ms(deployment, done):
    longest = 0
    while not done.wait(1):
        longest = max(longest, deployment.status().label_wait_ms)
    return longest


def _mean_p_clicks(settings, models, examples, from_ms):
    """Of each version, on the impressions that were shown last before it was published."""
    batches, times = [], []
    for record in examples:
        steps, views, *_ = wire.decode_examples(record.value, settings.history, "examples").examples
        shown = steps[steps["kind"] == Step.SHOWN]
        rows, item = shown["view_row"].astype(np.int64), shown["item"].copy()
        batches.append(Batch.of(take(views, rows), item, 0 * item, Ragged.blank(len(rows))))
        times.append(shown["at"])
    order = np.argsort(times := np.concatenate(times))
    everything, replica = concat(batches), Replica(settings)
    for record in models:
        for update in replica.decode([SimpleNamespace(topic="models", value=record.value)]):
            replica.load(update)
            if record.timestamp_ms >= from_ms:
                latest = order[: np.searchsorted(times[order], record.timestamp_ms)][-_PROBES:]
                yield replica.bundle.model.predict(take(everything, latest)).p_click.mean()
