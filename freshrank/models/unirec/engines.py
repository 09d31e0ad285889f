"""Ways to learn a lesson: on the host, on a GPU, and on a GPU as one CUDA graph."""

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
from freshrank.models.unirec.noise import DeviceNoise, HostNoise, Noise
from freshrank.models.unirec.objective import Objective
from freshrank.models.unirec.sampling import TrainingBatch, largest_shapes
from freshrank.models.unirec.vectors import ItemVectors


class HostEngine:
    def __init__(
        self, objective: Objective, vectors: ItemVectors, options: UniRecOptions, history: int
    ) -> None:
        self.adam = Adam(objective, options.learning_rate)
        self._objective = objective
        self._vectors = vectors
        self._device = vectors.device
        self._shapes = largest_shapes(options, history)

    def learn(self, lesson: TrainingBatch[Array], random: np.random.Generator) -> None:
        slots = lesson.items - 1
        self._vectors.begin(slots[1:], random)
        tensors = to_device(lesson, self._device)
        of_weights, of_vectors = self._gradients(tensors, self._vectors[slots], HostNoise(random))
        self.adam.apply_on_host(of_weights.numpy())
        self._vectors.step_on_host(slots[1:], of_vectors[1:].numpy())

    def _gradients(
        self, lesson: TrainingBatch[Tensor], vectors: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        loss = self._objective(lesson, vectors.requires_grad_(), noise)
        return self.adam.gradients(loss, None, vectors)


class DeviceEngine(HostEngine):
    """Tensor operations alone, launched one by one."""

    def __init__(
        self, objective: Objective, vectors: ItemVectors, options: UniRecOptions, history: int
    ) -> None:
        super().__init__(objective, vectors, options, history)
        self._noise = DeviceNoise(self._device)

    def learn(self, lesson: TrainingBatch[Array], random: np.random.Generator) -> None:
        self._reseed(random)
        self._update(to_device(lesson, self._device))
        self._vectors.mark(lesson.items[1:] - 1)

    def _reseed(self, random: np.random.Generator) -> None:
        self._noise.generator.manual_seed(int(random.integers(1 << 62)))

    def _update(self, lesson: TrainingBatch[Tensor]) -> None:
        borrowed = self._vectors.borrow(lesson.items - 1, self._noise)
        of_weights, of_vectors = self._gradients(lesson, borrowed.vectors, self._noise)
        self.adam.apply(of_weights)
        self._vectors.step(borrowed, of_vectors)


class GraphedEngine(DeviceEngine):
    """Lessons are padded to the largest that the options allow. The host never waits for one."""

    _staging: Staging | None = None

    def learn(self, lesson: TrainingBatch[Array], random: np.random.Generator) -> None:
        staging = self._staging = self._staging or self._capture(lesson)
        staging.send(leaves(lesson))
        self._reseed(random)
        self._replay()
        self._vectors.mark(lesson.items[1:] - 1)

    def _capture(self, example: TrainingBatch[Array]) -> Staging:
        staging = Staging(self._shapes, leaves(example), self._device)
        lesson = cast(TrainingBatch[Tensor], with_leaves(example, iter(staging.tensors)))

        def warm_up() -> None:
            borrowed = self._vectors.borrow(lesson.items - 1, self._noise)
            self._gradients(lesson, borrowed.vectors, self._noise)

        (self._replay,) = graphs.capture(
            self._device, warm_up, lambda: self._update(lesson), random=self._noise.generator
        )
        return staging


def engine_for(device: torch.device) -> type[HostEngine]:
    return HostEngine if device.type == "cpu" else GraphedEngine
