"""Recall@50 of the next click, in one pass over a log through the real core.

    FRESHRANK_DATA=... python benchmarks/retrieval.py beauty movielens

Each sampled click is looked for in the candidates as they stood 10 s before it: nothing younger
has reached the user's history, the counts or the weights. Items that the user had clicked or
disliked by then are left out. Settings come from `FRESHRANK_*`.
"""

import argparse
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from real_logs import read_folder

from freshrank.config import load_settings
from freshrank.config.unirec import UniRecOptions
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.search import Search
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files.batches import batches
from freshrank.kernels.columns import Array, Ragged, concat, take
from freshrank.messages import Attributes
from freshrank.schema.events import CLICK, IMPRESSION, Events

LAG_MS = 10_000
COUNT = 50
# These logs have so few items that search is exact. A walk is forced, at a fraction of its effort.
SHORT_WALK = UniRecOptions(exact_up_to=0, scanned=512, walk_steps=32)


def read_events(name: str) -> tuple[Events, Mapping[str, Attributes]]:
    """A log with its feedback at the time of its impressions, and its items' attributes."""
    files = read_folder(Path(os.environ["FRESHRANK_DATA"]) / name)
    events = concat([part for part, _ in batches(files.log, 0, 0)])
    events.rows["at"] = events.rows["ts"]
    return events, files.items


def clicks_of(events: Events) -> Events:
    """As if no impression had been logged."""
    clicks = take(events, np.flatnonzero(events.rows["kind"] == CLICK))
    clicks.rows["impression"] = 0
    return clicks


def one_pass(engine: Embedded, events: Events, sample: Array) -> dict[str, float]:
    """The share of the sampled events whose item each source held, and the blend."""
    ts, users, items, kinds = (events.rows[field] for field in ("ts", "user", "item", "kind"))
    known = np.searchsorted(ts, ts[sample] - LAG_MS, side="right")
    judged: defaultdict[int, list[int]] = defaultdict(list)
    hits: Counter[str] = Counter()
    bundle, applied = engine.trainer.bundle, 0
    candidates = Candidates(bundle, engine.catalogue)
    walk = bundle.unirec and Search(bundle.unirec, bundle.items, SHORT_WALK)
    for stop in np.unique(known).tolist():
        if stop > applied:
            engine.apply(take(events, np.arange(applied, stop)), int(ts[stop - 1]))
        for row in applied + np.flatnonzero(kinds[applied:stop] != IMPRESSION):
            judged[users[row]].append(items[row])
        applied = stop

        asked = sample[known == stop]
        _, first, owners = np.unique(users[asked], return_index=True, return_inverse=True)
        serving = engine.partition.serving_features(events.user_names[asked[first]].tolist())
        serving = serving._replace(excluded=Ragged.of([judged[one] for one in users[asked[first]]]))
        eligible = candidates.eligible
        query = Query((), serving, eligible, [(eligible, np.arange(len(first)))])
        found = candidates.find(query, COUNT)
        found["blend"] = candidates.blend(found, COUNT)
        if walk:
            found["unirec by a short walk"] = walk.keys(query, COUNT)
        for name, keys in found.items():
            hits[name] += int((keys[owners, :COUNT] == items[asked, None]).sum())
    return {name: count / len(sample) for name, count in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", help="folders of $FRESHRANK_DATA")
    parser.add_argument("--sample", type=int, default=10_000, help="clicks drawn from each log")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--clicks-only", action="store_true", help="no other events or attributes")
    args = parser.parse_args()
    settings = load_settings(model="ftrl", window="10s")
    for name in args.logs:
        events, attributes = read_events(name)
        if args.clicks_only:
            events, attributes = clicks_of(events), {}
        clicks = np.flatnonzero(events.rows["kind"] == CLICK)
        sample = np.sort(np.random.default_rng(args.seed).permutation(clicks)[: args.sample])
        with tempfile.TemporaryDirectory() as folder, Embedded(settings, Path(folder)) as engine:
            engine.listings.update_all(attributes)
            recalls = one_pass(engine, events, sample)
        margin = 1.96 * (recalls["blend"] * (1 - recalls["blend"]) / len(sample)) ** 0.5
        figures = ", ".join(f"{source} {recall:.3f}" for source, recall in recalls.items())
        print(f"{name}: {figures} (each to within about {margin:.3f})", flush=True)


if __name__ == "__main__":
    main()
