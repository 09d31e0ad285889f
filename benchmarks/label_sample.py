"""What sampling a busy feed saves the trainer, and what it costs the model.

    FRESHRANK_DATA=... python -m benchmarks.label_sample [feed] [ranklens] [kuairand]

Three trainers take turns on the same examples, in batches as large as a backlog's. One learns from
everything. Two sample: as `replay` does, which predicts every row, and as on Kafka, which learns
the same model and measures only the sample.

`feed` is simulated. The real logs are too quiet to be sampled, so their clocks
are sped up to `--rate` rows a second. `--clicks` also drops clicks at random, down to that rate.
The figures are of each log's second half, as the first window is shown before any label.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.rounds import print_rows
from benchmarks.traffic import FEED, settings_for
from freshrank.config import Settings, load_settings
from freshrank.core.training.backlog import MAX_RELEASED
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import Files, read_files
from freshrank.inputs.files.batches import batches, profiles
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import measure
from freshrank.schema.examples import Examples
from freshrank.schema.heads import CLICK_HEAD

_TOP = 0.1  # of the rows, by their predicted chance of a click


def sped_up(name: str, settings: Settings, rate: float, clicks: float) -> Files:
    folder = Path(os.environ["FRESHRANK_DATA"], name)
    log = pl.read_csv(min(folder.glob("log.csv*")))
    # By rank, so that a night is as busy as an evening.
    ts = log["ts"][0] + (log["ts"].rank("min") * 1000.0 / rate).cast(pl.Int64)
    is_kept = np.random.default_rng(0).random(log.height) < clicks / log["click"].mean()
    log = log.with_columns(ts=ts, click=log["click"] * is_kept.astype(int))
    tables = (folder / f"{side}.csv" for side in ("items", "users"))
    return read_files(log, *(one if one.exists() else None for one in tables), settings)


def joined(shell: Embedded, files: Files) -> Iterator[Examples]:
    log, items, users = files
    shell.listings.update_all(items)
    for events in profiles(users, shell.settings.declared):
        shell.join(events, shell.clock)
    for events, _ in batches(log, shell.settings.feedback_delay, 0):
        events.rows["at"] = events.rows["ts"].clip(min=shell.clock)
        examples = shell.join(events, int(events.rows["at"][-1]))
        for start in range(0, len(examples.steps), MAX_RELEASED):
            yield examples.between(start, start + MAX_RELEASED)


def compare(settings: Settings, files: Files) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as scratch, Embedded(settings, Path(scratch)) as shell:
        whole = settings.model_copy(update={"deep": replace(settings.deep, rows_per_second=10**9)})
        trainers = {
            "everything": Trainer(whole, shell.catalogue),
            "a sample": shell.trainer,
            "a sample, measured on it": Trainer(settings, shell.catalogue),
        }
        runs: dict[str, list[tuple]] = {name: [] for name in trainers}
        for examples in joined(shell, files):
            for name, trainer in trainers.items():
                started = time.process_time()
                trainer.learn(examples)
                spent_s, own = time.process_time() - started, trainer.tally.learned
                events = own.impressions + own.clicks + own.dislikes
                runs[name].append((spent_s, events, *trainer.last_learned))
    return {name: figures(*zip(*own, strict=True)) for name, own in runs.items()}


def figures(spent_s: tuple, events: tuple, *parts: tuple[Array, ...]) -> list[str]:
    half = len(events) // 2
    predicted, labels = (np.concatenate(one[half + 1 :]) for one in parts)
    measured = np.flatnonzero(np.isfinite(predicted[:, CLICK_HEAD]))
    p, clicked = predicted[measured, CLICK_HEAD], labels[measured, CLICK_HEAD] > 0
    quality, top = measure(clicked, p), p >= np.quantile(p, 1 - _TOP)
    return [
        f"{1e6 * sum(spent_s[half + 1 :]) / (events[-1] - events[half]):.1f}",
        f"{quality.log_loss:.5f}",
        f"{quality.auc:.4f}",
        f"{p.mean():.4f}, {clicked.mean():.4f}",
        f"{p[top].mean():.4f}, {clicked[top].mean():.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=["feed", "ranklens", "kuairand"])
    parser.add_argument("--clicks", type=float, nargs="+", default=[1.0, 0.05])
    parser.add_argument("--rate", type=float, default=FEED.impressions_per_s)
    parser.add_argument("--seed", type=int, default=0)
    given, rows = parser.parse_args(), []
    for name in given.logs:
        is_feed = name == "feed"
        own = settings_for(FEED) if is_feed else {"learned_retrieval": False}
        settings = load_settings(window="10s", seed=given.seed, **own)
        for clicks in [FEED.click_rate] if is_feed else given.clicks:
            if is_feed:
                files = read_files(FEED.log, FEED.items, FEED.users, settings)
            else:
                files = sped_up(name, settings, given.rate, clicks)
            rows += [[name, kept, *one] for kept, one in compare(settings, files).items()]
    header = ["", "Learns from", "CPU µs an event", "Log-loss", "AUC", "Mean p, click rate"]
    print_rows([*header, "The same, in the top tenth"], rows)


if __name__ == "__main__":
    main()
