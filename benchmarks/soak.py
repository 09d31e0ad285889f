"""Memory, disk and speed under simulated users and items that are ever new.

    python -m benchmarks.soak

It drives the embedded shell, with caps low enough to be reached in the first two million events.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.rounds import print_rows
from freshrank.config import load_settings
from freshrank.embedded.shell import Embedded
from freshrank.messages import ItemUpdate
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, Events
from freshrank.schema.keys import keys_of

ROWS = 10_000  # impressions in a batch, a millisecond apart
FILLING = 2  # million events, after which every cap has been reached
CAPS = {
    "max_users": 100_000,
    "user_cache_mb": 16,
    "max_catalogue": 50_000,
    "max_items": 1 << 15,
    "wide": {"rows": 1 << 20},
    "deep": {"counter_rows": 1 << 20, "embedding_rows": 1 << 17},
}


def batch(rng: np.random.Generator, start: int) -> list[Events]:
    """A user lasts for about 5 impressions and an item for about 20, and neither comes back."""
    ts = start + np.arange(ROWS)
    users = np.char.add("u", ((ts + rng.integers(20_000, size=ROWS)) // 5).astype(str))
    numbers = (ts + rng.integers(100_000, size=ROWS)) // 20
    items = np.char.add("i", numbers.astype(str))
    luck, sources = rng.random(ROWS), []
    for kind, rows in {
        IMPRESSION: luck >= 0,
        CLICK: luck < 0.1 + 0.1 * (numbers % 4),
        DISLIKE: luck > 0.99,
    }.items():
        events = Events.of(kind, users[rows].tolist(), items[rows].tolist(), ts[rows])
        events.rows["id"] = keys_of(map(str, ts[rows]))
        sources.append(events)
    return sources


def resident_mb() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * 4096 / 1e6


def reference_s() -> float:
    """The CPU time of a fixed job, which shows how fast the host is at the moment."""
    started = time.process_time()
    np.unique(keys_of(map(str, range(30_000))))
    return time.process_time() - started


class Million(NamedTuple):
    """The figures of a million events."""

    resident_mb: float
    disk_mb: float
    users: int
    rate: float  # events per CPU second
    reference_s: float


def millions(engine: Embedded, folder: Path) -> Iterator[Million]:
    rng, start, events = np.random.default_rng(0), 0, 0
    for million in count(1):
        before, spent, resident, references = events, 0.0, [], []
        while events < million * 1_000_000:
            sources = batch(rng, start)
            new = range(start // 20 + 5000, (start + ROWS) // 20 + 5000)
            started = time.process_time()
            engine.update_items(ItemUpdate(f"i{n}", {"topic": f"t{n % 4}"}) for n in new)
            engine.merge_and_apply(sources, start + ROWS - 1)
            engine.rank(sorted(set(sources[1].user_names[:8])))
            spent += time.process_time() - started
            start, events = start + ROWS, events + sum(len(one.rows) for one in sources)
            resident.append(resident_mb())
            if start % (10 * ROWS) == 0:
                references.append(reference_s())
        disk_mb = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        users, rate = engine.partition.progress.users, (events - before) / spent
        yield Million(np.mean(resident), disk_mb, users, rate, np.median(references))


def print_tenths(found: list[Million]) -> None:
    """The last column takes out the host's drift, and is relative to the first row."""
    numbers = np.arange(FILLING, len(found))
    rows, first = [], None
    for own in np.array_split(numbers, min(10, len(numbers))):
        mean = Million(*np.mean([found[at] for at in own], axis=0))
        first = first or mean
        speed = mean.rate * mean.reference_s / (first.rate * first.reference_s)
        rows.append(
            [f"{own[0]} to {own[-1] + 1}", *(f"{x:,.0f}" for x in mean[:-1]), f"{speed:.2f}"]
        )
    header = ["Million events", "Resident MB", "Disk MB", "Users", "Events per CPU second"]
    print_rows([*header, "Against the fixed job"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="of events")
    parser.add_argument("--model", default="wide-deep")
    parser.add_argument("--unirec", action="store_true")
    given = parser.parse_args()
    if given.millions <= FILLING:
        parser.error(f"the first {FILLING} million only fill the caps")

    settings = load_settings(
        model=given.model, learned_retrieval=given.unirec, window="10s", horizon="1m", **CAPS
    )
    found = []
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        for million in islice(millions(engine, Path(folder)), given.millions):
            found.append(million)
            print(len(found), *(f"{figure:.5g}" for figure in million), file=sys.stderr)
    print_tenths(found)


if __name__ == "__main__":
    main()
