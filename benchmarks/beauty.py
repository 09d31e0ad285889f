"""UniRec on Amazon Beauty under its paper's protocol, whole and with each part switched off.

    FRESHRANK_DATA=... python benchmarks/beauty.py [VARIANT ...]

A user's last click is the test, and the one before it picks the epoch. Each is ranked against 100
items drawn uniformly from those that the user never clicked. The weights, counts, neighbours and
classes come from the other clicks alone, through the real core; the validation click joins only
the history from which the test click is predicted.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from retrieval import read_clicks

from freshrank.config import Settings, load_settings
from freshrank.config.unirec import UniRecOptions
from freshrank.core.joining.partition import Partition
from freshrank.core.training.item_learning import count_items
from freshrank.kernels.columns import Array, concat, length, take
from freshrank.models.unirec.inputs import Clicks, Histories
from freshrank.models.unirec.model import UniRec
from freshrank.schema.events import Events
from freshrank.state.items.stats import Items
from freshrank.state.store import Store

NEGATIVES, CUT = 100, 10
NO_DECAY = 10**12
# Chosen on the validation clicks: several passes over one log need more restraint than a stream.
OPTIONS = UniRecOptions(
    dropout=0.5,
    minibatch=256,
    popular_share=0.3,
    learning_rate=0.001,
    embedding_rate=0.1,
    sequence_weight=2,
    frequent_weight=10,
    transfer_weight=100,
)
VARIANTS: dict[str, dict[str, bool]] = {
    "whole": {},
    "no-sequence-enhancement": {"sequence_enhancement": False},
    "no-item-enhancement": {"item_enhancement": False},
    "no-time": {"interval_view": False, "calendar_view": False},
    "no-mixture-attention": {"mixture_attention": False},
    "no-curriculum": {"curriculum": False},
    "no-interval-view": {"interval_view": False},
    "no-calendar-view": {"calendar_view": False},
    "map-reads-item": {"map_reads_item": True},
}


class HeldOut(NamedTuple):
    before: Histories
    slots: Array  # [users, 1 + NEGATIVES], the clicked item first


class Split(NamedTuple):
    items: Items
    training: Clicks
    validation: HeldOut
    test: HeldOut


def split(clicks: Events, settings: Settings) -> Split:
    by_user = np.argsort(clicks.rows["user"], kind="stable")
    own_rows = np.split(by_user, np.flatnonzero(np.diff(clicks.rows["user"][by_user])) + 1)
    validation, test = (np.array([rows[back] for rows in own_rows]) for back in (-2, -1))
    training = take(clicks, np.setdiff1d(by_user, [validation, test]))
    users, end = clicks.user_names[test].tolist(), int(clicks.rows["ts"][-1])

    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        partition = Partition(store, settings)
        examples = partition.apply(training, end)
        for_validation = Histories.of(partition.serving_features(users).views)
        longer = Histories.of(
            partition.serving_features(users, take(clicks, np.sort(validation))).views
        )
        store.close()
    for_test = for_validation._replace(keys=longer.keys, times_s=longer.times_s)

    items, steps = Items(settings), examples.steps
    catalogue, first = np.unique(clicks.rows["item"], return_index=True)
    names = dict(zip(catalogue.tolist(), clicks.item_names[first], strict=True))
    items.observe(catalogue, np.zeros(len(catalogue), bool), names)  # known, but not counted
    count_items(items, examples, steps)
    learnable = Clicks(steps["item"], Histories.of(examples.views, steps["view_row"]))

    random = np.random.default_rng(0)

    def held_out(before: Histories, rows: Array) -> HeldOut:
        keys = []
        for row, own in zip(rows, own_rows, strict=True):
            drawn = random.choice(catalogue, NEGATIVES + len(own), replace=False)
            unseen = drawn[~np.isin(drawn, clicks.rows["item"][own])]
            keys.append([clicks.rows["item"][row], *unseen[:NEGATIVES]])
        return HeldOut(before, items.slots(np.array(keys)))

    return Split(
        items,
        take(learnable, np.flatnonzero(learnable.before.keys[:, 0])),
        held_out(for_validation, validation),
        held_out(for_test, test),
    )


def ranks(model: UniRec, items: Items, held_out: HeldOut) -> Array:
    """From 1. A tie counts against the clicked item."""
    found = []
    for rows in np.array_split(np.arange(length(held_out)), length(held_out) // 512 + 1):
        part = take(held_out, rows)
        scores = (model.vectors.on_host()[part.slots] @ model.queries(part.before)[:, :, None])[
            :, :, 0
        ]
        totals = scores + np.log(model.prior().chances(items.trend_levels(part.slots)))
        found.append((~(totals < totals[:, :1])).sum(1))
    return concat(found)


def ndcg(found: Array) -> float:
    return float(((found <= CUT) / np.log2(1 + found)).mean())


def train(
    data: Split, options: UniRecOptions, settings: Settings, epochs: int
) -> tuple[int, Array]:
    """The epoch that is best on validation, and its test ranks."""
    options = replace(options, curriculum_clicks=epochs * length(data.training))
    model = UniRec(options, data.items, settings.history, settings.seed, torch.device("cpu"))
    random = np.random.default_rng(settings.seed)
    best, chosen = -1.0, (0, np.zeros(0))
    for epoch in range(1, epochs + 1):
        model.learn(take(data.training, random.permutation(length(data.training))))
        model.flush()
        if (score := ndcg(ranks(model, data.items, data.validation))) > best:
            best, chosen = score, (epoch, ranks(model, data.items, data.test))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"all by default: {', '.join(VARIANTS)}")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.variants) - VARIANTS.keys():
        parser.error(f"no such variant: {', '.join(unknown)}")

    settings = load_settings(
        seed=args.seed, frequency_half_life=NO_DECAY, trending_half_life=NO_DECAY
    )
    torch.set_num_threads(settings.threads)
    data = split(read_clicks("beauty"), settings)
    uniform, frequent = data.test.before.uniform, data.items.are_frequent(data.test.slots[:, 0])
    groups = {
        "uniform": uniform,
        "non-uniform": ~uniform,
        "frequent": frequent,
        "less frequent": ~frequent,
    }
    heads = (f"{name} ({np.count_nonzero(rows)})" for name, rows in groups.items())
    print("| variant | epoch | NDCG@10 | HR@10 | MRR@10 |", " | ".join(heads), "|")
    for name in args.variants or VARIANTS:
        epoch, found = train(data, replace(OPTIONS, **VARIANTS[name]), settings, args.epochs)
        figures = [ndcg(found), (found <= CUT).mean(), ((found <= CUT) / found).mean()]
        figures += [ndcg(found[rows]) for rows in groups.values()]
        print(f"| {name} | {epoch} |", " | ".join(f"{x:.4f}" for x in figures), "|", flush=True)


if __name__ == "__main__":
    main()
