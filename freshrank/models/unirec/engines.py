"""A training step of UniRec: on the host, or on a GPU as one CUDA graph."""

import logging
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array
from freshrank.models.engines import graphs
from freshrank.models.engines.staging import Staging
from freshrank.models.nn.optimisers import Adam
from freshrank.models.nn.tensors import leaves, to_device, with_leaves
from freshrank.models.unirec.leanings import Leanings
from freshrank.models.unirec.noise import Noise
from freshrank.models.unirec.objective import Objective
from freshrank.models.unirec.sampling import TrainingBatch, largest_shapes
from freshrank.models.unirec.vectors import ItemVectors

_log = logging.getLogger(__name__)


class Engine:
    """Trains on a CPU, where loops update the item vectors."""

    def __init__(
        self, objective: Objective, vectors: ItemVectors, options: UniRecOptions, history: int
    ) -> None:
        self.adam = Adam(objective, options.learning_rate)
        self.leanings = Leanings(options.leaning_rate, vectors.device)
        self._objective = objective
        self._vectors = vectors
        self._noise = Noise(vectors.device)
        self._shapes = largest_shapes(options, history)

    def learn(self, batch: TrainingBatch[Array], random: np.random.Generator) -> None:
        self._step(batch, random)
        self._vectors.mark(batch.items[1:] - 1)
        self._vectors.inheritance.mark(batch.items - 1, batch.traits)
        self.adam.mark()
        self.leanings.mark()

    def _step(self, batch: TrainingBatch[Array], random: np.random.Generator) -> None:
        vectors, slots = self._vectors, batch.items[1:] - 1
        tensors = to_device(batch, vectors.device)
        vectors.begin_on_host(slots, random)
        if batch.traits.size:
            vectors.inherit(tensors.items - 1, tensors.traits)
        self._reseed(random)
        grad_weights, grad_leanings, grad_vectors = self._gradients(tensors)
        self.adam.apply(grad_weights)
        vectors.step_on_host(slots, grad_vectors[1:].numpy())
        if batch.passed.size:
            self.leanings.step(grad_leanings)
        if batch.traits.size:
            vectors.inheritance.step_on_host(tensors.traits, grad_vectors)

    def _reseed(self, random: np.random.Generator) -> None:
        self._noise.generator.manual_seed(int(random.integers(1 << 62)))

    def _gradients(self, batch: TrainingBatch[Tensor]) -> tuple[Tensor, ...]:
        """Autograd starts from the rows that are read, so no gradient is as large as the table."""
        vectors = self._vectors.at(batch.items - 1).requires_grad_()
        leanings = self.leanings.weights.values.clone().requires_grad_()
        shifts = partial(self.leanings.shifts, weights=leanings)
        with torch.enable_grad():
            loss = self._objective(batch, vectors, shifts, self._noise)
            return self.adam.gradients(loss, leanings, vectors)


class GraphedEngine(Engine):
    """The same step in tensor operations alone, which a GPU replays while the host goes on.

    Batches are padded to the largest that the options allow.
    """

    uses_graphs = True
    _staging: Staging | None = None

    def _step(self, batch: TrainingBatch[Array], random: np.random.Generator) -> None:
        staging = self._staging = self._staging or self._capture(batch)
        staging.send(leaves(batch))
        self._reseed(random)
        self._replay()

    def _capture(self, example: TrainingBatch[Array]) -> Staging:
        device, vectors = self._vectors.device, self._vectors
        staging = Staging(self._shapes, leaves(example), device)
        batch = cast(TrainingBatch[Tensor], with_leaves(example, iter(staging.tensors)))

        def step() -> None:
            slots = batch.items - 1
            vectors.begin(slots, self._noise)
            vectors.inherit(slots, batch.traits)
            grad_weights, grad_leanings, grad_vectors = self._gradients(batch)
            self.adam.apply(grad_weights)
            self.leanings.step(grad_leanings)
            vectors.step(slots, grad_vectors)
            vectors.inheritance.step(batch.traits, grad_vectors)

        try:
            (self._replay,) = graphs.capture(
                device, lambda: self._gradients(batch), step, random=self._noise.generator
            )
        except graphs.UncapturableError as error:
            self._replay, self.uses_graphs = step, False
            _log.warning("UniRec trains without a CUDA graph, and so more slowly: %s", error)
        return staging


def engine_for(device: torch.device) -> type[Engine]:
    return Engine if device.type == "cpu" else GraphedEngine
