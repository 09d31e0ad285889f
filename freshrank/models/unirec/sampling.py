"""The host's half of a training step: what to compare with what, and how much it weighs."""

from typing import Generic, NamedTuple

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array, concat, distinct, take
from freshrank.models.nn.tensors import Column
from freshrank.models.unirec import enhancement
from freshrank.models.unirec.encoder import Places, places_of
from freshrank.models.unirec.inputs import NO_SLOT, Clicks, ItemFacts, Prior, Sequences
from freshrank.models.unirec.times import FIELDS, MOST_CODES


class TrainingBatch(NamedTuple, Generic[Column]):
    """A minibatch as numbers alone. Zeros may be added along any axis, and change nothing.

    An item is named by its place in `items`, and a history by its row in `places`.
    """

    items: Column  # each one's slot plus 1, sorted. The first is 0, which is no item.
    places: Places[Column]

    asking: Column  # [views, clicks] the history before each click
    targets: Column
    negatives: Column
    repeats: Column  # how often each negative was drawn
    spared: Column  # [clicks, negatives] what a user has clicked is never offered to them

    full: Column  # histories, and what thinning left of each
    thinned: Column
    sequence_weights: Column

    centres: Column
    neighbours: Column  # [centres, K]
    frequent: Column
    item_weights: Column


def largest_shapes(options: UniRecOptions, history: int) -> list[tuple[int, ...]]:
    """Of a lesson's columns, in order."""
    clicks, negatives, views = options.minibatch, options.negatives, _views(options)
    items = 1 + clicks * (history + 1 + options.neighbours) + negatives
    by_place, by_click = ((views + 1) * clicks, history), (clicks,)
    return [
        (items,),
        *(by_place, by_place, by_place, (MOST_CODES,), (clicks * history, len(FIELDS))),
        *((views, clicks), by_click, (negatives,), (negatives,), (clicks, negatives)),
        *(by_click, by_click, by_click),
        *(by_click, (clicks, options.neighbours), by_click, by_click),
    ]


class BatchSampler:
    def __init__(self, options: UniRecOptions, items: ItemFacts) -> None:
        self._options = options
        self._items = items
        self.variances = enhancement.Variances()

    def plan(
        self, clicks: Clicks, prior: Prior, progress: float, random: np.random.Generator
    ) -> TrainingBatch[Array]:
        """`progress` goes from 0 to 1 over the curriculum."""
        options, targets = self._options, self._items.slots(clicks.item)
        full = Sequences.of(clicks.before, self._items, options)
        views = [full, full._replace(by_calendar=~full.by_calendar)][: _views(options)]
        uniform, thinned = self._thin(full, clicks.before.uniform, random)
        sequences = concat([*views, thinned]).trimmed()
        negatives, repeats = np.unique(self._negatives(prior, random), return_counts=True)
        centres, neighbours = self._neighbours(targets, random)
        frequent = self._items.are_frequent(centres)

        named = [NO_SLOT], sequences.slots.ravel(), targets, negatives, neighbours.ravel()
        slots = distinct(np.concatenate(named))
        asking = np.arange(len(views) * len(targets)).reshape(len(views), -1)
        return TrainingBatch(
            slots + 1,
            places_of(sequences, slots.searchsorted(sequences.slots), options),
            asking,
            slots.searchsorted(targets),
            slots.searchsorted(negatives),
            repeats.astype(np.float32),
            already_clicked(negatives, full.slots),
            uniform,
            asking.size + np.arange(len(uniform)),
            self._sequence_weights(clicks.before.variance[uniform], progress).astype(np.float32),
            slots.searchsorted(centres),
            slots.searchsorted(neighbours),
            frequent,
            self._item_weights(centres, frequent, progress).astype(np.float32),
        )

    def _negatives(self, prior: Prior, random: np.random.Generator) -> Array:
        """Drawn at even steps along the prior, which covers it better than independent draws."""
        share, count = prior.by_trend, self._options.negatives
        points = (np.arange(count) + random.random(count)) / count
        by_trend, evenly = np.split(points, [np.searchsorted(points, share)])
        return self._items.draw((evenly - share) / (1 - share), by_trend / share)

    def _thin(
        self, full: Sequences, uniform: Array, random: np.random.Generator
    ) -> tuple[Array, Sequences]:
        """The uniform rows that thinning changes, and what it leaves of them."""
        rows = np.flatnonzero(uniform & self._options.sequence_enhancement)
        chosen = take(full, rows)
        frequent = self._items.are_frequent(chosen.slots)
        thinned = enhancement.thin(chosen, frequent, self._options.min_kept, random)
        changed = np.flatnonzero((thinned.present != chosen.present).any(1))
        return rows[changed], take(thinned, changed)

    def _neighbours(self, targets: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """The clicked items that have neighbours, and a sample of each one's."""
        if not self._options.item_enhancement:
            return targets[:0], targets[:0, None]
        centres = distinct(targets)
        links = self._items.links(centres)
        frequencies = self._items.frequencies(links.slots)
        neighbours = enhancement.sample_neighbours(links, frequencies, self._options, random)
        linked = neighbours[:, 0] != NO_SLOT
        return centres[linked], neighbours[linked]

    def _sequence_weights(self, variances: Array, progress: float) -> Array:
        if not len(variances):
            return variances
        ease, options = self.variances.ease(variances), self._options
        return options.sequence_weight * enhancement.curriculum_weight(progress, ease, options)

    def _item_weights(self, centres: Array, frequent: Array, progress: float) -> Array:
        options = self._options
        transfer = options.transfer_weight * enhancement.transfer_weight(progress, options)
        weights = np.full(len(centres), transfer)
        if frequent.any():
            levels = np.log1p(self._items.frequencies(centres[frequent]))
            ease = (levels - levels.min()) / (np.ptp(levels) or 1)
            curriculum = enhancement.curriculum_weight(progress, ease, options)
            weights[frequent] = options.frequent_weight * curriculum
        return weights


def already_clicked(negatives: Array, clicked: Array) -> Array:
    """For each row of `clicked`, which of the sorted negatives are in it."""
    at = np.searchsorted(negatives, clicked).clip(max=len(negatives) - 1)
    rows, places = np.nonzero(negatives[at] == clicked)
    found = np.zeros((len(clicked), len(negatives)), bool)
    found[rows, at[rows, places]] = True
    return found


def _views(options: UniRecOptions) -> int:
    return 1 + (options.train_both_views and options.interval_view and options.calendar_view)
