"""Mean `p_click` on a real log, with simulated trouble: late clicks, and a click outage.

FRESHRANK_DATA=... python -m benchmarks.calibration
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from freshrank.config import load_settings
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import read_log
from tests.delayed import learn

ROWS, OUTAGE, AFTER = 60_000, (30_000, 50_000), 5000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_settings().model)
    settings = load_settings(model=parser.parse_args().model, window="10s", learned_retrieval=False)
    log = read_log(Path(os.environ["FRESHRANK_DATA"], "kuairand", "log.csv")).rows[:ROWS]
    log = log.cast({"click": pl.Int8})

    def report(trouble: str, heard: pl.DataFrame, delay_ms: object, judged: slice) -> None:
        with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
            mean_p, rate = (
                learn(engine, heard, delay_ms)[judged].mean(),
                log["click"][judged].mean(),
            )
        print(f"{trouble}: mean p_click {mean_p:.4f}, rate {rate:.4f}, {mean_p / rate - 1:+.1%}")

    late = np.random.default_rng(0).random(ROWS) < 0.3
    report("30% of clicks late", log, np.where(late, 300_000, 5000), slice(None))
    lost = pl.int_range(ROWS).is_between(*OUTAGE, closed="left")
    heard = log.with_columns(click=pl.when(lost).then(0).otherwise("click"))
    report("after an outage", heard, 5000, slice(OUTAGE[1], OUTAGE[1] + AFTER))


if __name__ == "__main__":
    main()
