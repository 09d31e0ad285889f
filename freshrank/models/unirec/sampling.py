"""The host's half of a training step: what to compare with what, and how much it weighs."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array, Ragged, concat, distinct, take
from freshrank.kernels.key_index import numbered
from freshrank.models.nn.tensors import Column
from freshrank.models.unirec import enhancement
from freshrank.models.unirec.attributes import MOST_TRAITS, trait_count, traits_of
from freshrank.models.unirec.encoder import Timeline, timeline_of
from freshrank.models.unirec.inputs import NO_SLOT, PASSED, Clicks, LiveItems, Prior, Sequences
from freshrank.models.unirec.times import FIELDS, HARMONICS, MOST_CODES


class TrainingBatch(NamedTuple, Generic[Column]):
    """A minibatch as numbers alone. Zeros may be added along any axis, and change nothing.

    An item is named by its index in `items`, and a history by its row in `clicked`.
    """

    items: Column  # [items] each one's slot plus 1. The first is 0, which is no item.
    traits: Column  # [items, traits] as `traits_of` gives them
    clicked: Column  # [histories, length]
    timeline: Timeline[Column]

    asking: Column  # [views, clicks] the history before each click
    passed: Column  # [clicks, 2, length] the dislikes and unclicks before it
    targets: Column  # [clicks]
    negatives: Column  # [negatives]
    repeats: Column  # [negatives] how often each was drawn
    spared: Column  # [clicks, negatives] what a user has clicked is never offered to them

    full: Column  # [pairs] histories
    thinned: Column  # [pairs] what thinning left of each
    sequence_weights: Column  # [pairs]

    centres: Column  # [centres] items
    neighbours: Column  # [centres, K]
    frequent: Column  # [centres] bool
    item_weights: Column  # [centres]


def largest_shapes(options: UniRecOptions, history: int) -> list[tuple[int, ...]]:
    """Of a batch's columns, in order."""
    clicks, negatives, views = options.minibatch, options.negatives, _views(options)
    items = 1 + clicks * (history + 2 * PASSED + 1 + options.neighbours) + negatives
    by_position, by_click = ((views + 1) * clicks, history), (clicks,)
    return [
        *((items,), (items, MOST_TRAITS), by_position, by_position, by_position),
        *((MOST_CODES,), (MOST_CODES, HARMONICS, 1), (clicks * history, len(FIELDS))),
        *((views, clicks), (clicks, 2, PASSED), by_click),
        *((negatives,), (negatives,), (clicks, negatives)),
        *(by_click, by_click, by_click),
        *(by_click, (clicks, options.neighbours), by_click, by_click),
    ]


class BatchSampler:
    """Draws the negatives, thinned histories and neighbours for a minibatch of clicks."""

    def __init__(self, options: UniRecOptions, items: LiveItems) -> None:
        self._options = options
        self._items = items
        self.variances = enhancement.Variances()
        self.attributes: Callable[[Array], Ragged] | None = None  # the tokens of items, by key

    def sample(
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

        slots, (clicked, passed, right, wrong, own, near) = _renumber(
            sequences.slots,
            clicks.before.passed_slots(self._items),
            targets,
            negatives,
            centres,
            neighbours,
        )
        asking = np.arange(len(views) * len(targets)).reshape(len(views), -1)
        return TrainingBatch(
            slots + 1,
            self.traits(slots),
            clicked,
            timeline_of(sequences, options),
            asking,
            passed,
            right,
            wrong,
            repeats.astype(np.float32),
            already_clicked(wrong, clicked[: len(targets)], len(slots)),
            uniform,
            asking.size + np.arange(len(uniform)),
            self._sequence_weights(clicks.before.variance[uniform], progress).astype(np.float32),
            own,
            near,
            frequent,
            self._item_weights(centres, frequent, progress).astype(np.float32),
        )

    def traits(self, slots: Array) -> Array:
        if not (self.attributes and self._options.attribute_rate):
            return np.zeros((len(slots), 0), np.int64)
        return traits_of(
            self.attributes(self._items.keys(slots)), trait_count(self._items.capacity)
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


def already_clicked(negatives: Array, clicked: Array, items: int) -> Array:
    """For each row of `clicked`, which distinct negatives are in it. All are below `items`."""
    columns = np.full(items, len(negatives))
    columns[negatives] = np.arange(len(negatives))
    found = np.zeros((len(clicked), len(negatives) + 1), bool)
    found[np.arange(len(clicked))[:, None], columns[clicked]] = True
    return found[:, :-1]


def _renumber(*parts: Array) -> tuple[Array, list[Array]]:
    """The distinct slots, with NO_SLOT first, and each part as indices into them."""
    slots = np.concatenate([[NO_SLOT], *(part.ravel() for part in parts)])
    numbers, firsts = numbered(slots)
    pieces = np.split(numbers[1:], np.cumsum([part.size for part in parts[:-1]]))
    return slots[firsts], [one.reshape(part.shape) for one, part in zip(pieces, parts, strict=True)]


def _views(options: UniRecOptions) -> int:
    return 1 + (options.train_both_views and options.interval_view and options.calendar_view)
