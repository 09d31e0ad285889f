"""UniRec as an online learner: clicks in, and a query for each user out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array, concat, length, take
from freshrank.kernels.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.nn.tensors import to_device
from freshrank.models.unirec.encoder import places_of
from freshrank.models.unirec.engines import HostEngine, engine_for
from freshrank.models.unirec.inputs import NO_SLOT, Clicks, Histories, ItemFacts, Prior, Sequences
from freshrank.models.unirec.objective import Objective
from freshrank.models.unirec.sampling import BatchSampler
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
        engine: type[HostEngine] | None = None,
    ) -> None:
        self.options = options
        self._items = items
        self._seed = seed
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            objective = Objective(options, history).to(device)
        self.vectors = ItemVectors(items.capacity, options.size, options.embedding_rate, device)
        self._planner = BatchSampler(options, items)
        self.engine = (engine or engine_for(device))(objective, self.vectors, options, history)
        self._encoder = objective.encoder
        is_quick = options.blocks == 1 and device.type == "cpu"
        self._quick = QuickEncoder(self._encoder, options) if is_quick else None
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
        sequences = Sequences.of(histories, self._items, self.options).trimmed()
        if self._quick:
            return self._quick(self.vectors.on_host()[sequences.slots], sequences)
        slots = sequences.slots
        places = places_of(sequences, np.arange(slots.size).reshape(slots.shape), self.options)
        with torch.inference_mode():
            vectors = self.vectors[slots.ravel()]
            queries: Tensor = self._encoder(vectors, to_device(places, vectors.device))
        return queries.cpu().numpy()

    def prior(self) -> Prior:
        live, total_level = self._items.census()
        share = float(self.options.popular_share) if total_level else 0.0
        return Prior(share, total_level, (1 - share) / max(live, 1))

    def tables(self) -> Mapping[str, Table]:
        return {
            **prefixed("network", self.engine.adam.tables()),
            **self.vectors.tables(),
            "variances": self._planner.variances.table,
            "learned": self._learned,
        }

    def _step(self, clicks: Clicks) -> None:
        learned = int(self._learned.values[0])
        random = np.random.default_rng([self._seed, learned])  # a restart draws the same
        progress = min(learned / self.options.curriculum_clicks, 1)
        self.engine.learn(self._planner.plan(clicks, self.prior(), progress, random), random)
        self.engine.adam.mark()
        self._learned.values += length(clicks)
        self._learned.dirty[:] = CHANGED
