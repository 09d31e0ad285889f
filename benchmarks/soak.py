"""Memory, disk and speed under simulated users and items that are ever new.

    python -m benchmarks.soak

It drives the embedded shell, with caps low enough to be reached in the first million events.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from freshrank.config import load_settings
from freshrank.embedded.shell import Embedded
from freshrank.messages import ItemUpdate
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, Events, keys_of

ROWS = 10_000  # impressions in a batch, a millisecond apart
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=10, help="of events")
    parser.add_argument("--model", default="wide-deep")
    parser.add_argument("--unirec", action="store_true")
    given = parser.parse_args()

    settings = load_settings(
        model=given.model, learned_retrieval=given.unirec, window="10s", horizon="1m", **CAPS
    )
    rng, start, events = np.random.default_rng(0), 0, 0
    print("million events  resident MB  disk MB    users  events per CPU second")
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        for million in range(1, given.millions + 1):
            before, spent, resident = events, 0.0, []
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
            disk = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
            users, rate = engine.partition.progress.users, (events - before) / spent
            print(
                f"{million:14}{np.mean(resident):13.0f}{disk:9.0f}{users:9,}{rate:23,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
