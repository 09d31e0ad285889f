"""Peak memory for reading, checking and sorting a generated log in random order.

python benchmarks/large_log.py --rows 20000000 [--replay]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from freshrank.config import load_settings
from freshrank.inputs.files import read_log
from freshrank.inputs.files.timeline import timeline
from freshrank.replay.run import replay

ROWS_AT_ONCE, USERS, ITEMS = 250_000, 20_000, 5000
START_MS = 1_700_000_000_000


def generate(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, ROWS_AT_ONCE):
            size = min(ROWS_AT_ONCE, rows - start)
            frame = pl.DataFrame(
                {
                    "user": random.integers(USERS, size=size),
                    "item": random.integers(ITEMS, size=size),
                    "ts": START_MS + random.integers(100 * rows, size=size),
                    "click": random.random(size) < 0.3,
                    "context.tab": random.integers(4, size=size),
                }
            )
            named = [pl.format(f"{name}-0000-0000-{{}}", name) for name in ("user", "item")]
            frame.with_columns(user=named[0], item=named[1]).write_csv(
                file, include_header=not start
            )


def report(step: str) -> None:
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # in KiB, on Linux
    print(f"{step}: peak {peak_mb:,.0f} MiB, {time.process_time():.1f} CPU s so far", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--replay", action="store_true", help="also learn it, with FTRL")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        writer = multiprocessing.get_context("spawn").Process(
            target=generate, args=(path, given.rows)
        )
        writer.start()
        writer.join()
        print(f"{given.rows:,} rows, {path.stat().st_size / 2**20:,.0f} MiB of CSV")
        report("imported")
        log = read_log(path)
        report("read and checked")
        if given.replay:
            replay(load_settings(model="ftrl"), log, {}, {})
            report("replayed")
        else:
            report(f"sorted {sum(map(len, timeline(log, 10_000))):,} events")


if __name__ == "__main__":
    main()
