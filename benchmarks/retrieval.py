"""Recall@50 of the next click, in one pass over a log's clicks through the real core.

    FRESHRANK_DATA=... python benchmarks/retrieval.py beauty movielens

Each sampled click is looked for in the candidates as they stood 10 s before it: nothing younger
has reached the user's history, the counts or the weights. Settings come from `FRESHRANK_*`.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from freshrank.config import Settings, load_settings
from freshrank.config.unirec import UniRecOptions
from freshrank.core.serving.candidates import Candidates
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import read_log
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.schema.events import CLICK, Events

LAG_MS = 10_000
COUNT = 50
COLUMNS = ("UniRec", "UniRec by a walk", "co-click", "trending", "blend")
# These logs have so few items that search is exact. A walk is forced, at a fraction of its effort.
SHORT_WALK = UniRecOptions(exact_up_to=0, scanned=512, walk_steps=32)


def read_clicks(name: str) -> Events:
    """In time order; the clicks of one instant keep the file's order."""
    rows = read_log(Path(os.environ["FRESHRANK_DATA"]) / name / "log.csv").rows
    rows = rows.filter("click").sort("ts", maintain_order=True)
    clicks = Events.of(CLICK, rows["user"].to_list(), rows["item"].to_list(), rows["ts"].to_numpy())
    clicks.rows["at"] = clicks.rows["ts"]
    return clicks


def one_pass(settings: Settings, clicks: Events, sample: Array) -> tuple[Array, float]:
    """Whether each of COLUMNS held each sampled click, and the walk's share of the exact items."""
    ts, users, items = (clicks.rows[field] for field in ("ts", "user", "item"))
    known = np.searchsorted(ts, ts[sample] - LAG_MS, side="right")
    clicked: defaultdict[int, list[int]] = defaultdict(list)
    hits, shared, applied = [], [], 0
    with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
        candidates = Candidates(engine.trainer.bundle, engine.catalogue)
        walking = Candidates(engine.trainer.bundle, engine.catalogue, SHORT_WALK)
        for stop in np.unique(known).tolist():
            if stop > applied:
                engine.apply(take(clicks, np.arange(applied, stop)), int(ts[stop - 1]))
            for row in range(applied, stop):
                clicked[users[row]].append(items[row])
            applied = stop

            asked = sample[known == stop]
            _, first, owners = np.unique(users[asked], return_index=True, return_inverse=True)
            serving = engine.partition.serving_features(clicks.user_names[asked[first]].tolist())
            # A worker leaves out only a user's last 50 clicks; this protocol leaves out all.
            excluded = Ragged.of([clicked[user] for user in users[asked[first]]])
            serving = serving._replace(excluded=excluded)
            sources, walked = (
                candidates.sources(serving, COUNT),
                walking.sources(serving, COUNT)["unirec"],
            )
            shared += map(np.isin, sources["unirec"][:, :COUNT], walked[:, :COUNT])
            lists = (
                sources["unirec"],
                walked,
                sources["coclick"],
                sources["trending"],
                candidates.blend(sources, COUNT),
            )
            hits.append([(keys[owners, :COUNT] == items[asked, None]).any(1) for keys in lists])
    return np.hstack(hits).T, float(np.mean(shared))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", help="folders of $FRESHRANK_DATA")
    parser.add_argument("--sample", type=int, default=10_000, help="clicks drawn from each log")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    args = parser.parse_args()
    settings = load_settings(model="ftrl")
    print("| log | sampled |", " | ".join(COLUMNS), "| 95% interval | walk against exact |")
    for name in args.logs:
        clicks = read_clicks(name)
        sample = np.random.default_rng(args.seed).permutation(len(clicks.rows))[: args.sample]
        hits, shared = one_pass(settings, clicks, np.sort(sample))
        recalls = " | ".join(f"{recall:.3f}" for recall in hits.mean(0))
        margin = 1.96 * hits[:, -1].std() / len(hits) ** 0.5
        print(f"| {name} | {len(hits)} | {recalls} | ±{margin:.3f} | {shared:.3f} |", flush=True)


if __name__ == "__main__":
    main()
