"""Rows per CPU second: the FTRL kernel alone, beside Vowpal Wabbit's native driver with `--ftrl`.

    python -m benchmarks.ftrl_kernel

Both start from blank weights, and are given the same hashed features, values and rates. For each
row, both predict and then update. freshrank does so for two heads, from arrays in memory; VW for
the clicks alone, from its text file or its binary cache. VW reads in a second thread, and handing
rows over costs it dearly. The last figure is the nearest to kernel against kernel: it counts only
VW's learning thread, with whichever source suits that better.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import vowpalwabbit

from benchmarks.real_logs import read_folder
from benchmarks.rounds import interleave, per_cpu_second, print_rows, print_table
from benchmarks.traffic import Traffic, settings_for
from freshrank.config import load_settings
from freshrank.config.models import WideOptions
from freshrank.embedded.shell import Embedded
from freshrank.kernels.columns import Array, take
from freshrank.models.features.crosses import Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.linear.ftrl import Wide
from freshrank.models.linear.targets import Targets
from freshrank.replay.run import replay
from freshrank.schema.examples import Examples, Step
from freshrank.schema.features import CLICKS, Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN

OPTIONS = WideOptions()
Part = tuple[Features, Schedule]


class Recorder:
    """Watches a replay, and keeps each impression's features with its labels."""

    def __init__(self, labels: Array) -> None:
        self.parts: list[Part] = []
        self._labels = labels
        self._encoder = Encoder(OPTIONS)

    def begin(self, engine: Embedded) -> None:
        self._catalogue = engine.catalogue

    def observe(self, examples: Examples, rows: Array) -> None:
        shown = examples.steps[examples.steps["kind"] == Step.SHOWN]
        item, position = shown["item"].copy(), shown["position"].astype(np.int64)
        views = take(examples.views, shown["view_row"])
        batch = Batch.of(views, item, position, self._catalogue.attributes(item))
        learn = np.full(len(rows), Operation.LEARN, np.int8)
        schedule = Schedule(learn, np.arange(len(rows)), self._labels[rows])
        self.parts.append((self._encoder.shown(batch, schedule), schedule))


def record(traffic: Traffic, folder: Path) -> list[Part]:
    recorder = Recorder(traffic.log["click", "dislike"].to_numpy().astype(np.float32, order="C"))
    settings = load_settings(model="ftrl", **settings_for(traffic))
    replay(settings, *read_folder(traffic.write(folder)), observer=recorder)
    return recorder.parts


def write_for_vw(parts: list[Part], path: Path) -> None:
    """VW takes a name that is a number as the weight's index, so it hashes nothing."""
    with path.open("wb") as file:
        for features, schedule in parts:
            row = schedule.row.repeat(np.diff(features.starts))
            label = 2 * schedule.labels[row, CLICKS].astype(np.int8) - 1
            slot, value = features.keys % OPTIONS.rows, features.values
            words = pl.DataFrame({"row": row, "label": label, "slot": slot, "value": value})
            lines = (
                words.filter(pl.col("value") != 0)
                .group_by("row", "label", maintain_order=True)
                .agg(words=pl.format("{}:{}", "slot", "value"))
                .select(pl.format("{} | {}", "label", pl.col("words").list.join(" ")))
            )
            lines.write_csv(file, include_header=False, quote_style="never")


def run_vw(*source: str) -> float:
    """Return the progressive log-loss."""
    arguments = (
        f"--quiet --noconstant -b {OPTIONS.rows.bit_length() - 1} --loss_function logistic "
        f"--ftrl --ftrl_alpha {OPTIONS.alpha} --ftrl_beta {OPTIONS.beta} "
        f"--l1 {OPTIONS.l1} --l2 {OPTIONS.l2}"
    )
    model = vowpalwabbit.Workspace(arg_list=[*arguments.split(), *source])
    loss = model.get_sum_loss() / model.get_weighted_examples()
    model.finish()
    return float(loss)


def run_freshrank(parts: list[Part]) -> list[Array]:
    """Return the logits."""
    wide = Wide(OPTIONS, BUILT_IN)
    return [wide.walk(features, Targets.plain(steps)) for features, steps in parts]


def click_loss(parts: list[Part], logits: list[Array]) -> float:
    labels = np.concatenate([schedule.labels[:, CLICKS] for _, schedule in parts])
    return float(np.logaddexp(0, (1 - 2 * labels) * np.concatenate(logits)[:, CLICKS]).mean())


def best_per_thread_second(count: int, *ways: Callable[[], object]) -> float:
    """Only the calling thread counts."""
    seconds = []
    for work in ways:
        started = time.thread_time()
        work()
        seconds.append(time.thread_time() - started)
    return count / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--ids", type=int, default=100_000, help="users, and as many items")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    rows = round(given.events / (1 + Traffic.click_rate))
    with tempfile.TemporaryDirectory() as scratch:
        parts = record(Traffic(rows, given.ids, given.ids), Path(scratch))
        write_for_vw(parts, text := Path(scratch, "rows.vw"))
        from_text = partial(run_vw, "-d", str(text))
        from_cache = partial(from_text, "--cache_file", f"{text}.cache")
        # These first runs also compile the kernel and write the cache.
        losses = click_loss(parts, run_freshrank(parts)), from_cache()
        contenders = {
            "freshrank, two heads": partial(per_cpu_second, rows, partial(run_freshrank, parts)),
            "VW, text": partial(per_cpu_second, rows, from_text),
            "VW, cache": partial(per_cpu_second, rows, from_cache),
            "VW's learning thread": partial(best_per_thread_second, rows, from_text, from_cache),
        }
        rates = interleave(contenders, given.rounds)
    print_table("Rows per CPU second", rates, *list(contenders)[1:])
    width = sum(np.count_nonzero(features.values) for features, _ in parts) / rows
    print_rows(
        ["Rows", "Features a row", "Click log-loss, freshrank", "Click log-loss, VW"],
        [[f"{rows:,}", f"{width:.1f}", *(f"{loss:.4f}" for loss in losses)]],
    )


if __name__ == "__main__":
    main()
