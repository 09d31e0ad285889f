"""UniRec on Amazon Beauty with each user's last click held out, whole or with a part switched off.

    FRESHRANK_DATA=... python benchmarks/beauty.py [VARIANT ...]

A user's last click is the test, and the one before it picks the epoch. It is ranked among all items
but those that the user had clicked before and, as in the paper, against 100 items drawn uniformly
from those that the user never clicked. The weights, counts, neighbours and classes come from the
other clicks alone, through the real core; the validation click joins only the history from which
the test click is predicted.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from retrieval import clicks_of, read_events

from freshrank.config import Settings, load_settings
from freshrank.config.unirec import UniRecOptions
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.eligibility import EligibleItems
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.search import Search
from freshrank.core.training.item_learning import count_items
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, Ragged, concat, length, take
from freshrank.models.unirec.inputs import Clicks, Histories
from freshrank.models.unirec.model import UniRec
from freshrank.schema.events import Events
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.stats import Items
from freshrank.state.store import Store
from freshrank.state.users.sequences import ServingFeatures

NEGATIVES, CUT = 100, 10
VALIDATING = 4  # one user in this many picks the epoch
NO_DECAY = 10**12
# Chosen on the validation clicks: several passes over one log need more restraint than a stream.
OPTIONS = UniRecOptions(
    dropout=0.5,
    minibatch=512,
    negatives=2048,
    popular_share=0.1,
    learning_rate=0.004,
    embedding_rate=0.11,
    sequence_weight=2,
    frequent_weight=10,
    transfer_weight=100,
    coclick_weight=0.5,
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
    before: ServingFeatures  # which exclude all of each user's earlier clicks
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
        for_validation = partition.serving_features(users)
        for_test = partition.serving_features(users, take(clicks, np.sort(validation)))
        store.close()
    for_test.views.facts["uniform"] = for_validation.views.facts["uniform"]

    items, steps = Items(settings), examples.steps
    catalogue, first = np.unique(clicks.rows["item"], return_index=True)
    names = dict(zip(catalogue.tolist(), clicks.item_names[first], strict=True))
    items.observe(catalogue, np.zeros(len(catalogue), bool), names)  # known, but not counted
    count_items(items, examples, steps)
    learnable = Clicks(steps["item"], Histories.of(examples.views, steps["view_row"]))

    random = np.random.default_rng(0)

    def held_out(before: ServingFeatures, back: int) -> HeldOut:
        keys, earlier = [], [clicks.rows["item"][own[:back]] for own in own_rows]
        for own in own_rows:
            drawn = random.choice(catalogue, NEGATIVES + len(own), replace=False)
            unseen = drawn[~np.isin(drawn, clicks.rows["item"][own])]
            keys.append([clicks.rows["item"][own[back]], *unseen[:NEGATIVES]])
        return HeldOut(before._replace(excluded=Ragged.of(earlier)), items.slots(np.array(keys)))

    return Split(
        items,
        take(learnable, np.flatnonzero(learnable.before.keys[:, 0])),
        held_out(for_validation, -2),
        held_out(for_test, -1),
    )


def parts(held_out: HeldOut) -> Iterator[HeldOut]:
    for rows in np.array_split(np.arange(len(held_out.slots)), len(held_out.slots) // 512 + 1):
        yield take(held_out, rows)


def ranks(model: UniRec, items: Items, held_out: HeldOut, options: UniRecOptions) -> Array:
    """Among all items, in a worker's search: from 1, and CUT + 1 for any beyond CUT."""
    search, eligible, found = Search(model, items, options), EligibleItems(items, Catalogue(1)), []
    eligible.catch_up()
    for part in parts(held_out):
        query = Query((), part.before, eligible, [(eligible, np.arange(len(part.slots)))])
        hits = search.keys(query, CUT) == items.keys(part.slots[:, :1])
        found.append(1 + np.where(hits.any(1), hits.argmax(1), CUT))
    return concat(found)


def sampled_ranks(model: UniRec, items: Items, held_out: HeldOut) -> Array:
    """Among the negatives, by vectors and prior. A tie counts against the clicked item."""
    found = []
    for part in parts(held_out):
        queries = model.queries(Histories.of(part.before.views))
        tastes = np.einsum("uis,us->ui", model.vectors.on_host()[part.slots], queries)
        scores = tastes + np.log(model.prior().chances(items.trend_levels(part.slots)))
        found.append((~(scores < scores[:, :1])).sum(1))
    return concat(found)


def ndcg(found: Array) -> float:
    return float(((found <= CUT) / np.log2(1 + found)).mean())


def train(
    data: Split, options: UniRecOptions, settings: Settings, epochs: int
) -> tuple[int, UniRec]:
    """The epoch that is best on validation, and the model as it was then."""
    options = replace(options, curriculum_clicks=epochs * length(data.training))
    model = UniRec(options, data.items, settings.history, settings.seed, torch.device("cpu"))
    random = np.random.default_rng(settings.seed)
    validation = take(data.validation, np.arange(0, len(data.validation.slots), VALIDATING))
    best, chosen, weights = -1.0, 0, {}
    for epoch in range(1, epochs + 1):
        model.learn(take(data.training, random.permutation(length(data.training))))
        model.flush()
        score = ndcg(ranks(model, data.items, validation, options))
        print(f"epoch {epoch}: NDCG@10 {score:.4f} on validation", file=sys.stderr, flush=True)
        if score > best:
            best, chosen, weights = score, epoch, tables.snapshot(model.tables())
    tables.load(model.tables(), weights, whole=True)
    return chosen, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["whole"], help=", ".join(VARIANTS))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.variants) - VARIANTS.keys():
        parser.error(f"no such variant: {', '.join(unknown)}")

    settings = load_settings(
        seed=args.seed, frequency_half_life=NO_DECAY, trending_half_life=NO_DECAY
    )
    torch.set_num_threads(settings.threads)
    data = split(clicks_of(read_events("beauty")[0]), settings)
    items, test = data.items, data.test
    print("| variant | epoch | ranked among | NDCG@10 | HR@10 | MRR@10 |")
    for name in args.variants:
        options = replace(OPTIONS, **VARIANTS[name])
        epoch, model = train(data, options, settings, args.epochs)
        unlinked = replace(options, coclick_weight=0)
        for among, found in {
            "all items": ranks(model, items, test, options),
            "all items, no co-clicks": ranks(model, items, test, unlinked),
            f"{NEGATIVES} negatives, no co-clicks": sampled_ranks(model, items, test),
        }.items():
            figures = [ndcg(found), (found <= CUT).mean(), ((found <= CUT) / found).mean()]
            cells = " | ".join(f"{figure:.4f}" for figure in figures)
            print(f"| {name} | {epoch} | {among} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
