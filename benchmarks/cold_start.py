"""What content tells of new users and items: on simulated logs, and on RankLens's text.

python -m benchmarks.cold_start [--model MODEL] [--seed N] [WORLD ... | ranklens]

A gain is the model's AUC above .5 on a log's second half, as a share of the true chances'.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

import freshrank
from freshrank.kernels.quality import measure
from tests.cold_worlds import WORLDS, gain

_FIRST_SHOWINGS = 5


def simulated(name: str, seed: int, settings: dict[str, object]) -> None:
    make, rows = WORLDS[name]
    world, started = make(np.random.default_rng(seed), rows), time.process_time()
    share = gain(world, **settings)
    print(f"{name:20}{rows:7,} rows  gain {share:.2f}  {time.process_time() - started:4.1f} CPU s")


def ranklens(settings: dict[str, object]) -> None:
    folder = Path(os.environ["FRESHRANK_DATA"], "ranklens")
    log = pl.read_csv(folder / "log.csv.gz").drop("propensity", "slate")
    plain, text = (pl.read_csv(folder / f"{name}.csv") for name in ("items", "item_text"))
    earlier = pl.col("ts").rank("ordinal").over("item")
    is_new = log.select(earlier <= _FIRST_SHOWINGS).to_series().to_numpy()
    clicks = log["click"].to_numpy() > 0
    both = plain.join(text, on="item", how="left")
    declared = {"title": "text", "description": "text"}
    print(f"RankLens            AUC  log-loss   in an item's first {_FIRST_SHOWINGS} showings")
    for name, items in {"ids": None, "text": text, "attributes": plain, "both": both}.items():
        with freshrank.Learner(window="10s", attributes=declared, **settings) as learner:
            figures = learner.learn(log, items=items)
        new = measure(clicks[is_new], figures.scores.p_click[is_new])
        print(f"{name:17}", *(f"{q.auc:.4f}  {q.log_loss:.4f}  " for q in (figures.click, new)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORLD", help=", ".join([*WORLDS, "ranklens"]))
    parser.add_argument("--model")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    settings = {"model": given.model, "learned_retrieval": False}
    for name in given.names or WORLDS:
        if name == "ranklens":
            ranklens(settings)
        else:
            simulated(name, given.seed, settings)


if __name__ == "__main__":
    main()
