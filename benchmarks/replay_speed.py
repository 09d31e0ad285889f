"""Rows per CPU second: a whole replay, beside Vowpal Wabbit's linear model driven from Python.

    FRESHRANK_DATA=... python -m benchmarks.replay_speed

freshrank is timed from the files on: reading, join, features, RocksDB, model and metrics. VW is
given its lines ready-made, and only predicts and learns. Imports and compilation are not timed.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import vowpalwabbit

from benchmarks.real_logs import read_folder
from freshrank.config import load_settings
from freshrank.messages import Attributes
from freshrank.replay import replay

DELAY_MS = 10_000


def freshrank_replay(folder: Path, model: str) -> None:
    settings = load_settings(model=model, window="10s", feedback_delay="10s")
    replay(settings, *read_folder(folder))


def vw_words(values: Attributes) -> str:
    words = []
    for name, value in values.items():
        if name == "duration_ms":
            value = int(2 * math.log2(1 + value))
        words += (f"{name}={one}" for one in (value if isinstance(value, list) else [value]))
    return " ".join(word.replace(" ", "_").replace(":", "_") for word in words)


def vw_replay(folder: Path) -> tuple[int, Callable[[], None]]:
    log, items, users = read_folder(folder)
    lines = [
        f"|u {user} |i {item} |a {vw_words(items.get(item, {}))} "
        f"|p {vw_words(users.get(user, {}))} |c {vw_words(log.contexts[context])}"
        for user, item, context in log.rows.select("user", "item", "context").iter_rows()
    ]
    labelled = [f"{2 * y - 1} {line}" for y, line in zip(log.rows["click"], lines, strict=True)]
    times = log.rows["ts"].to_list()

    def run() -> None:
        model = vowpalwabbit.Workspace("--quiet -b 22 --loss_function logistic --link logistic")
        known = 0
        for ts, line in zip(times, lines, strict=True):
            while times[known] + DELAY_MS <= ts:
                model.learn(labelled[known])
                known += 1
            model.predict(line)
        model.finish()

    return len(lines), run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", default="kuairand")
    parser.add_argument("--models", nargs="+", default=["ftrl", "wide-deep"])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()

    folder = Path(os.environ["FRESHRANK_DATA"]) / given.log
    rows, vw = vw_replay(folder)
    contenders = {"VW from Python": vw}
    contenders |= {model: partial(freshrank_replay, folder, model) for model in given.models}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + given.repeats):  # interleaved; the first round only warms up
        for name, run in contenders.items():
            started = time.process_time()
            run()
            rates[name].append(rows / (time.process_time() - started))

    peer = statistics.median(rates["VW from Python"][1:])
    for name, (_, *timed) in rates.items():
        median = statistics.median(timed)
        spread = f"{min(timed):,.0f} to {max(timed):,.0f}"
        print(f"{name:16}{median:9,.0f} rows per CPU second ({spread}), {median / peer:.2f} x VW")


if __name__ == "__main__":
    main()
