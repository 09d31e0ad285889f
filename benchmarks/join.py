"""What the join costs for light users and for those with full histories, with no model or broker.

    python -m benchmarks.join

The traffic is simulated: slates of ten from 50,000 items, with one click in twenty.
"""

import time
from contextlib import closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.rounds import print_rows
from freshrank.config import load_settings
from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.embedded.inbox import as_events
from freshrank.messages import Feedback, Impression
from freshrank.schema.events import CLICK, IMPRESSION, Events
from freshrank.state import deltas
from freshrank.state.store import Store

USERS = [f"user-{number}" for number in range(100)]
GAP_MS, MEASURED = 600_000, 30  # between a user's slates, and how many of them are timed


def visit(random: Random, now_ms: int) -> Events:
    """A slate for every user."""
    shown = [
        Impression(user, [f"item-{n}" for n in random.sample(range(50_000), 10)], ts=now_ms)
        for user in USERS
    ]
    entries = ((one.user, str(item)) for one in shown for item in one.items or ())
    clicks = [Feedback(*entry, now_ms + 1000) for entry in entries if random.random() < 0.05]
    sources = as_events(IMPRESSION, shown), as_events(CLICK, clicks)
    for events in sources:
        events.rows["at"] = events.rows["ts"]
    return in_order(sources)


def measure(earlier_slates: int) -> list[str]:
    random, seconds, logged = Random(0), [0.0] * 3, 0
    with TemporaryDirectory() as scratch, closing(Store(Path(scratch))) as store:
        partition = Partition(store, load_settings())
        for number in range(-earlier_slates, MEASURED):
            now_ms = GAP_MS * (earlier_slates + number + 1)
            events, times = visit(random, now_ms), [time.process_time()]
            partition.advance(events, now_ms + GAP_MS - 1)
            if number < -1:
                continue
            times.append(time.process_time())
            partition.serving_features(USERS)
            times.append(time.process_time())
            partition.save()
            records, local = deltas.encode(store)
            store.commit(local)
            times.append(time.process_time())
            if number >= 0:
                seconds = [sum_ + times[at + 1] - times[at] for at, sum_ in enumerate(seconds)]
                logged += sum(len(key) + len(value or b"") for key, value in records.items())
        record_bytes = 8 * partition.records(USERS).sizes.mean()
    slates = MEASURED * len(USERS)
    sizes = (f"{one:,.0f}" for one in (record_bytes, logged / slates))
    return [*(f"{1e6 * one / slates:.1f}" for one in seconds), *sizes]


def main() -> None:
    header = ["Join, µs", "Serve, µs", "Commit, µs", "Record, bytes", "Changelog, bytes"]
    rows = [[f"{10 * slates:,}", *measure(slates)] for slates in (1, 250)]
    print_rows(["Items shown before; then for each slate:", *header], rows)


if __name__ == "__main__":
    main()
