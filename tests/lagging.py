"""A simulated live feed on the broker, whose clicks fall five windows behind and then catch up."""

import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from heapq import heappop, heappush
from itertools import count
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
from tests.deployment import PATIENCE_S

# In windows: clicks stop, come five behind, and at last all that are owed come at once.
FALLS_AT, BEHIND, CATCHES_UP_AT, ENDS_AT = 4, 5, 13, 16
NOTICED = 3  # windows: the wait that the trainer must report before the clicks catch up
_PROBES = 1000


class Outcome(NamedTuple):
    status: object
    longest_wait_ms: int
    ratios: list[float]  # mean p_click over the click rate, of each version from the third window


def run(deployment, settings, per_s, rate):
    """`settings` are those of the running deployment. The counts must come out exact."""
    window_ms, done, waits_ms = int(settings.window), Event(), [0]
    log = live_feed(ENDS_AT * window_ms / 60_000, per_s, rate)
    users, items, sent = log["user"].to_list(), log["item"].to_list(), Counter()
    messages = _messages(log, per_s, window_ms, lambda: max(waits_ms) > NOTICED * window_ms)
    start_ms = int(1000 * time.time())
    with ThreadPoolExecutor(3) as pool:
        watches = [
            pool.submit(_follow, deployment, topic, done) for topic in ("models", "examples")
        ]
        noting = pool.submit(_note_waits, deployment, waits_ms, done)
        try:
            for at, is_click, ts, number in messages:
                time.sleep(max((start_ms + at) / 1000 - time.time(), 0))
                send = deployment.client.click if is_click else deployment.client.impression
                row, fields = number % log.height, {"impression" if is_click else "id": number}
                send(users[row], items[row], ts=start_ms + ts, **fields)
                sent[is_click] += 1
            status = deployment.wait_until_learned(sent[False], sent[True])
        finally:
            done.set()
    noting.result()
    models, examples = (watch.result() for watch in watches)
    means = _mean_p_clicks(settings, models, examples, start_ms + 3 * window_ms)
    return Outcome(status, max(waits_ms), [mean / log["click"].mean() for mean in means])


def _messages(log, per_s, window_ms, is_noticed):
    """When to send each, whether it is a click, its time, and its impression's number.

    A deployment that is itself behind finds clicks less late than they were sent. So they stay
    behind until it has noticed, and the log repeats for as long as that takes.
    """
    delays = np.random.default_rng(1).exponential(window_ms / 8, log.height)
    delays, clicks = (
        np.minimum(delays, 0.9 * window_ms).astype(int).tolist(),
        log["click"].to_list(),
    )
    owed, ends_at = [], math.inf
    for number in count():
        at, row = number * 1000 // per_s, number % log.height
        may_end = at >= CATCHES_UP_AT * window_ms and ends_at == math.inf
        if may_end and (is_noticed() or at > ENDS_AT * window_ms + 1000 * PATIENCE_S):
            ends_at = at + (ENDS_AT - CATCHES_UP_AT) * window_ms
            owed = sorted((max(ts, at), True, ts, shown) for _, _, ts, shown in owed)
        while owed and (owed[0][0] < at or at >= ends_at):
            yield heappop(owed)
        if at >= ends_at:
            return
        yield at, False, at, number
        if clicks[row]:
            ts = at + delays[row]
            is_behind = ts > FALLS_AT * window_ms and ends_at == math.inf
            heappush(owed, (ts + is_behind * BEHIND * window_ms, True, ts, number))


def _follow(deployment, role, done):
    """Both topics are trimmed as the trainer goes, so they are read meanwhile."""
    records, topic = {}, getattr(deployment.topics, role)
    while not done.is_set():
        with closing(read(deployment.settings, topic, follow=True, timeout=5)) as following:
            records.update(((one.partition, one.offset), one) for one in following)
    return list(records.values())


def _note_waits(deployment, waits_ms, done):
    while not done.wait(1):
        waits_ms.append(deployment.status().label_wait_ms)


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
