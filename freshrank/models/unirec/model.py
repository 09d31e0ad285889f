"""UniRec as an online learner: clicks in, and a query for each user out."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array, Ragged, concat, distinct, length, take
from freshrank.kernels.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.engines.devices import torch_threads
from freshrank.models.nn.tensors import to_device
from freshrank.models.unirec.encoder import timeline_of
from freshrank.models.unirec.engines import Engine, engine_for
from freshrank.models.unirec.inputs import NO_SLOT, Clicks, Histories, LiveItems, Prior, Sequences
from freshrank.models.unirec.objective import Objective
from freshrank.models.unirec.sampling import BatchSampler
from freshrank.models.unirec.vectors import ItemVectors


class UniRec:
    """The retrieval model. It steps when a minibatch is full, however the clicks were cut.

    It learns how much likelier a user is to click an item than `prior` is to draw it, so what is
    popular now comes from the live counts, and the vectors need only hold taste.
    """

    def __init__(
        self,
        options: UniRecOptions,
        items: LiveItems,
        history: int,
        seed: int,
        device: torch.device,
        engine: type[Engine] | None = None,
        threads: int = 1,
    ) -> None:
        self.options = options
        self._items = items
        self._seed = seed
        self._threads = threads
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            objective = Objective(options, history).to(device)
        self.vectors = ItemVectors(
            items.capacity, options.size, options.embedding_rate, device, options.attribute_rate
        )
        self._sampler = BatchSampler(options, items)
        self.engine = (engine or engine_for(device))(objective, self.vectors, options, history)
        self._encoder = objective.encoder
        self._learned = ArrayTable(1, np.int64, served=False)  # clicks
        self._waiting: list[Clicks] = []

    @property
    def room(self) -> int:
        """How many more clicks fill the minibatch."""
        return self.options.minibatch - sum(map(length, self._waiting))

    def read_attributes_from(self, attributes: Callable[[Array], Ragged]) -> None:
        """`attributes` gives the tokens of items by their keys. Only training needs them."""
        self._sampler.attributes = attributes

    def admit(self, slots: Array) -> None:
        """These slots have gone to new items, which start with what their attributes give them."""
        if len(slots):
            slots = distinct(slots)
            self.vectors.reset(slots)
            with torch_threads(self._threads):
                self.vectors.endow(slots, self._sampler.traits(slots))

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
        """[users, size]. An item's score is query·vector + log prior. Changes nothing."""
        sequences = Sequences.of(histories, self._items, self.options).trimmed()
        timeline = to_device(timeline_of(sequences, self.options), self.vectors.device)
        with torch.inference_mode(), torch_threads(self._threads):
            queries: Tensor = self._encoder(self.vectors[sequences.slots], timeline)
            if (passed := histories.passed_slots(self._items)).size:
                leanings = self.engine.leanings
                queries += leanings.shifts(self.vectors[passed], leanings.weights.values)
        return queries.cpu().numpy()

    def prior(self) -> Prior:
        live, total_level = self._items.census()
        share = float(self.options.popular_share) if total_level else 0.0
        return Prior(share, total_level, (1 - share) / max(live, 1))

    def tables(self) -> Mapping[str, Table]:
        return {
            **prefixed("network", self.engine.adam.tables()),
            **self.vectors.tables(),
            **self.vectors.inheritance.tables(),
            **self.engine.leanings.tables(),
            "variances": self._sampler.variances.table,
            "learned": self._learned,
        }

    def _step(self, clicks: Clicks) -> None:
        learned = int(self._learned.values[0])
        random = np.random.default_rng([self._seed, learned])  # a restart draws the same
        progress = min(learned / self.options.curriculum_clicks, 1)
        batch = self._sampler.sample(clicks, self.prior(), progress, random)
        with torch_threads(self._threads):
            self.engine.learn(batch, random)
        self._learned.values += length(clicks)
        self._learned.dirty[:] = CHANGED
