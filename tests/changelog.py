"""Simulated live traffic, and what a worker with an empty disk would find in a changelog."""

import tempfile
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import NamedTuple

from freshrank.messages import Feedback, Impression
from freshrank.migration.users import upgraded
from freshrank.state import deltas
from freshrank.state.store import Store
from freshrank.streams.kafka.reading import read


class Traffic(NamedTuple):
    """Each user is shown a slate at random, so many times an hour."""

    users: int = 1
    per_hour: int = 1000
    slate: int = 1
    has_ids: bool = True
    has_contexts: bool = False
    click_rate: float = 0.05

    def seconds(self, start_ms):
        """For each second without end, its impressions and its clicks."""
        random, clicks, now_ms = Random(0), [], start_ms
        while True:
            shown, following = [], []
            for user in (f"user-{number}" for number in range(self.users)):
                for _ in range(int(self.per_hour / 3600 + random.random())):
                    items = [f"item-{n}" for n in random.sample(range(5000), self.slate)]
                    name = f"{random.getrandbits(48):012x}" if self.has_ids else None
                    context = {"tab": random.choice("abc"), "rank": random.randrange(4)}
                    context = context if self.has_contexts else None
                    shown.append(Impression(user, items, ts=now_ms, id=name, context=context))
                    clicked = [item for item in items if random.random() < self.click_rate]
                    following += (Feedback(user, item, now_ms + 1000) for item in clicked)
            yield shown, clicks
            clicks, now_ms = following, now_ms + 1000


def at_once(seconds):
    """Many seconds of traffic as one."""
    return [[one for own in kind for one in own] for kind in zip(*seconds, strict=True)]


def values_in(store):
    """The users, the progress and the offsets."""
    shared = b"user:", b"progress", b"inputs"
    return {key: value for key, value in store.committed_items(b"") if key.startswith(shared)}


def restored_by_partition(settings, topic):
    found, partition = {}, attrgetter("partition")
    for number, records in groupby(sorted(read(settings, topic), key=partition), partition):
        with tempfile.TemporaryDirectory() as scratch, closing(Store(Path(scratch))) as store:
            deltas.copy(store, upgraded(((one.key, one.value) for one in records), topic), {})
            assert not deltas.fold(store)
            found |= {(number, key): value for key, value in values_in(store).items()}
    return found


def restored(settings, topic):
    """For the users, whose keys are each in one partition."""
    return {key: value for (_, key), value in restored_by_partition(settings, topic).items()}
