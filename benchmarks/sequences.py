"""DFN against Wide & Deep on a SIMULATED log, where feedback follows what a user just did.

    python benchmarks/sequences.py [--rows 60000] [--seeds 1] [--only dfn]

Users have no lasting taste, so their ids say nothing. They click the topics of their latest
clicks and dislike those of their latest dislikes. They tire of a topic that they have skipped,
and of the whole feed when they have been skipping the very topics that they had clicked.
"""

import argparse
import csv
import math
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from freshrank.config import load_settings
from freshrank.inputs.files import read_attributes, read_log
from freshrank.kernels.quality import measure
from freshrank.replay.run import replay

USERS, ITEMS, TOPICS = 500, 2000, 12
VARIANTS: dict[str, dict[str, Any]] = {
    "ftrl": {"model": "ftrl"},
    "wide-deep": {"model": "wide-deep"},
    "dfn": {"model": "dfn"},
    **{
        f"dfn, no {part}": {"model": "dfn", "dfn": {part: False}}
        for part in ("clicks", "unclicks", "dislikes", "external_attention")
    },
}


def chances(
    topic: int, clicks: deque[int], skips: deque[int], dislikes: deque[int]
) -> tuple[float, float]:
    """The log-odds of a click, and of a dislike if there is none."""
    liked, hated = topic in clicks, topic in dislikes
    tired = min(skips.count(topic), 2)
    bored = sum(skipped in clicks for skipped in skips)
    click = -0.6 + 2.4 * liked - 1.2 * tired - 2.0 * hated - 0.3 * (bored - 2)
    return click, -3.2 + 3.0 * hated + 0.5 * tired


def simulate(folder: Path, rows: int, seed: int) -> np.ndarray:
    """Write log.csv and items.csv, and return each row's true chances of a click and a dislike."""
    random = np.random.default_rng(seed)
    topics = random.integers(TOPICS, size=ITEMS).tolist()
    quality = random.normal(0, 0.4, ITEMS).tolist()
    recent = [tuple(deque[int](maxlen=size) for size in (4, 8, 2)) for _ in range(USERS)]
    truth, log = np.empty((rows, 2)), [("user", "item", "ts", "click", "dislike")]
    for row, item in enumerate(random.integers(ITEMS, size=rows).tolist()):
        user, topic = row % USERS, topics[item]
        clicks, skips, dislikes = recent[user]
        click_odds, dislike_odds = chances(topic, clicks, skips, dislikes)
        p_click = 1 / (1 + math.exp(-click_odds - quality[item]))
        truth[row] = p_click, (1 - p_click) / (1 + math.exp(-dislike_odds))
        draw = random.random()
        clicked, disliked = draw < p_click, p_click <= draw < truth[row].sum()
        (clicks if clicked else dislikes if disliked else skips).append(topic)
        log.append((user, item, 1_767_225_600_000 + 1000 * row, int(clicked), int(disliked)))
    items = [("item", "topic"), *((item, f"topic-{topic}") for item, topic in enumerate(topics))]
    for name, lines in (("log.csv", log), ("items.csv", items)):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return truth


def compare(rows: int, seed: int, variants: list[str]) -> dict[str, list[float]]:
    """AUC and log-loss of clicks, then of dislikes, over the second half of the log."""
    with tempfile.TemporaryDirectory() as folder:
        predictions = {"true chances": simulate(Path(folder), rows, seed).T}
        log = read_log(Path(folder, "log.csv"))
        items = read_attributes(Path(folder, "items.csv"), "item")
    for name in variants:
        settings = load_settings(window="10s", seed=seed, learned_retrieval=False, **VARIANTS[name])
        predictions[name] = replay(settings, log, items, {}).scores.predicted.T

    half, results = slice(rows // 2, None), {}
    for name, chances_ in predictions.items():
        results[name] = []
        for label, p in zip(("click", "dislike"), chances_, strict=True):
            quality = measure(log.rows[label].to_numpy()[half], p[half])
            results[name] += [quality.auc, quality.log_loss]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", action="append", choices=VARIANTS)
    args = parser.parse_args()
    runs = [compare(args.rows, seed, args.only or list(VARIANTS)) for seed in range(args.seeds)]
    print(f"Simulated log, {args.rows} rows, second half, mean of {args.seeds} seed(s)")
    print(f"{'':28}click AUC  log-loss  dislike AUC  log-loss")
    for name in runs[0]:
        figures = np.mean([run[name] for run in runs], axis=0)
        print("{:28}{:9.4f}{:10.4f}{:13.4f}{:10.4f}".format(name, *figures))


if __name__ == "__main__":
    main()
