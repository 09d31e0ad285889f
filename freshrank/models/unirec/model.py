"""UniRec as an online learner: clicks in, and a query for each user out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, concat, distinct, length, take
from freshrank.models.optimisers import Adam
from freshrank.models.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.unirec import enhancement
from freshrank.models.unirec.encoder import Encoder
from freshrank.models.unirec.inputs import NO_SLOT, Clicks, Histories, ItemFacts, Prior, Sequences
from freshrank.models.unirec.options import UniRecOptions
from freshrank.models.unirec.serving import QuickEncoder
from freshrank.models.unirec.vectors import ItemVectors


class UniRec:
    """Steps when a minibatch is full, however the clicks were cut into calls.

    It learns how much likelier a user is to click an item than `prior` is to draw it, so what is
    popular now comes from the live counts, and the vectors need only hold taste.
    """

    def __init__(
        self,
        options: UniRecOptions,
        items: ItemFacts,
        history: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.options = options
        self._items = items
        self._seed = seed
        self._device = device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._encoder = Encoder(options, history)
        self._alignment = enhancement.Alignment(options)
        network = nn.ModuleList([self._encoder, self._alignment]).to(device)
        self._adam = Adam(network, options.learning_rate)
        is_quick = options.blocks == 1 and device.type == "cpu"
        self._quick = QuickEncoder(self._encoder, options) if is_quick else None
        self.vectors = ItemVectors(items.capacity, options.size, options.embedding_rate, device)
        self._variances = enhancement.Variances()
        self._learned = ArrayTable(1, np.int64, served=False)  # clicks
        self._waiting: list[Clicks] = []

    @property
    def room(self) -> int:
        """How many more clicks fill the minibatch."""
        return self.options.minibatch - sum(map(length, self._waiting))

    def learn(self, clicks: Clicks) -> None:
        start = 0
        while start < length(clicks):
            stop = min(start + self.room, length(clicks))
            self._waiting.append(take(clicks, np.arange(start, stop)))
            if not self.room:
                self.flush()
            start = stop

    def flush(self) -> None:
        """Train on a minibatch that is not yet full, so that the tables hold all there is."""
        if not self._waiting:
            return
        clicks, self._waiting = concat(self._waiting), []
        known = np.flatnonzero(self._items.slots(clicks.item) != NO_SLOT)
        if len(known):
            self._step(take(clicks, known))

    def queries(self, histories: Histories) -> Array:
        """An item's score for each user is query·vector + log prior. Changes nothing."""
        sequences = self._sequences(histories).trimmed()
        if self._quick:
            return self._quick(self.vectors.on_host()[sequences.slots], sequences)
        with torch.inference_mode():
            queries: Tensor = self._encoder(self.vectors.lookup(sequences.slots), sequences)
        return queries.cpu().numpy()

    def prior(self) -> Prior:
        live, total_level = self._items.census()
        share = float(self.options.popular_share) if total_level else 0.0
        return Prior(share, total_level, (1 - share) / max(live, 1))

    def tables(self) -> Mapping[str, Table]:
        return {
            **prefixed("network", self._adam.tables()),
            **self.vectors.tables(),
            "variances": self._variances.table,
            "learned": self._learned,
        }

    def _sequences(self, histories: Histories) -> Sequences:
        options = self.options
        by_calendar = ~(histories.uniform & options.interval_view) & options.calendar_view
        slots = self._items.slots(histories.keys)
        return Sequences(slots, histories.times_s, histories.keys != 0, by_calendar)

    def _step(self, clicks: Clicks) -> None:
        options, learned = self.options, int(self._learned.values[0])
        random = np.random.default_rng([self._seed, learned])  # a restart draws the same
        progress = min(learned / options.curriculum_clicks, 1)
        targets, full = self._items.slots(clicks.item), self._sequences(clicks.before)

        views = [full]
        if options.train_both_views and options.interval_view and options.calendar_view:
            views.append(full._replace(by_calendar=~full.by_calendar))
        uniform, thinned = self._thin(full, clicks.before.uniform, random)
        sequences = concat([*views, thinned]).trimmed()
        negatives, repeats = np.unique(self._negatives(random), return_counts=True)
        centres, neighbours = self._neighbours(targets, random)

        vectors = self.vectors.borrow([sequences.slots, targets, negatives, neighbours], random)
        encoded = self._encoder(vectors.lookup(sequences.slots), sequences, random)
        right, wrong, own, near = vectors.gather(targets, negatives, centres, neighbours)
        queries, from_thinned = encoded.split([len(views) * len(targets), len(uniform)])
        queries = queries.view(len(views), len(targets), -1)
        loss = next_click_loss(
            queries, right, wrong, negative_offsets(negatives, repeats, full.slots)
        )
        if len(uniform):
            ease = self._variances.ease(clicks.before.variance[uniform])
            weights = enhancement.curriculum_weight(progress, ease, options)
            losses = self._alignment.sequence_losses(queries[0, uniform], from_thinned)
            loss = loss + losses @ self._tensor(options.sequence_weight * weights)
        if len(centres):
            loss = loss + self._item_loss(own, near, centres, neighbours, progress)

        torch.autograd.backward(loss)
        self._adam.step()
        self.vectors.step(vectors)
        self._learned.values += len(targets)
        self._learned.marks[:] = CHANGED

    def _negatives(self, random: np.random.Generator) -> Array:
        """Drawn at even steps along the prior, which covers it better than independent draws."""
        share, count = self.prior().by_trend, self.options.negatives
        points = (np.arange(count) + random.random(count)) / count
        by_trend, evenly = np.split(points, [np.searchsorted(points, share)])
        return self._items.draw((evenly - share) / (1 - share), by_trend / share)

    def _thin(
        self, full: Sequences, uniform: Array, random: np.random.Generator
    ) -> tuple[Array, Sequences]:
        """The uniform rows that thinning changes, and what it leaves of them."""
        rows = np.flatnonzero(uniform & self.options.sequence_enhancement)
        chosen = take(full, rows)
        frequent = self._items.are_frequent(chosen.slots)
        thinned = enhancement.thin(chosen, frequent, self.options.min_kept, random)
        changed = np.flatnonzero((thinned.present != chosen.present).any(1))
        return rows[changed], take(thinned, changed)

    def _neighbours(self, targets: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """The clicked items that have neighbours, and a sample of each one's."""
        if not self.options.item_enhancement:
            return targets[:0], targets[:0]
        centres = distinct(targets)
        links = self._items.links(centres)
        frequencies = self._items.frequencies(links.slots)
        neighbours = enhancement.sample_neighbours(links, frequencies, self.options, random)
        linked = neighbours[:, 0] != NO_SLOT
        return centres[linked], neighbours[linked]

    def _item_loss(
        self, own: Tensor, near: Tensor, centres: Array, neighbours: Array, progress: float
    ) -> Tensor:
        options, frequent = self.options, self._items.are_frequent(centres)
        weights = np.full(
            len(centres), options.transfer_weight * enhancement.transfer_weight(progress, options)
        )
        if frequent.any():
            levels = np.log1p(self._items.frequencies(centres[frequent]))
            ease = (levels - levels.min()) / (np.ptp(levels) or 1)
            curriculum = enhancement.curriculum_weight(progress, ease, options)
            weights[frequent] = options.frequent_weight * curriculum
        enhanced = enhancement.with_neighbours(own, near, self._tensor(neighbours != NO_SLOT))
        losses = self._alignment.item_losses(own, enhanced, self._tensor(frequent))
        return losses @ self._tensor(weights)

    def _tensor(self, array: Array) -> Tensor:
        dtype = torch.bool if array.dtype == bool else torch.float32
        return torch.as_tensor(array, dtype=dtype, device=self._device)


def negative_offsets(negatives: Array, repeats: Array, clicked: Array) -> Array:
    """What each click adds to the score of each of the sorted negatives, drawn `repeats` times.

    What a user has already `clicked` is never offered to them, so it is no negative of theirs.
    """
    at = np.searchsorted(negatives, clicked).clip(max=len(negatives) - 1)
    rows, places = np.nonzero(negatives[at] == clicked)
    offsets = np.tile(np.log(repeats, dtype=np.float32), (len(clicked), 1))
    offsets[rows, at[rows, places]] = -1e4
    return offsets


def next_click_loss(queries: Tensor, targets: Tensor, negatives: Tensor, offsets: Array) -> Tensor:
    """Sampled softmax, summed over clicks and averaged over the views that lead `queries`."""
    wrong = queries @ negatives.T + torch.from_numpy(offsets).to(queries)
    right = (queries * targets).sum(2, keepdim=True)
    return -torch.cat([right, wrong], 2).log_softmax(2)[:, :, 0].sum() / len(queries)
