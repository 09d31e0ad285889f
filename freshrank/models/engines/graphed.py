"""The same step as two CUDA graphs: the forward pass, and the backward pass with the updates.

Between them the host reads the logits, which FTRL needs, and sends back their slopes. That is the
step's only wait. The second graph runs while the host gathers and sends the next minibatch.

Minibatches are padded with empty bags, empty histories and rows of zeros, whose slopes are zero.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array, length
from freshrank.models.engines import graphs
from freshrank.models.engines.eager import GpuEngine
from freshrank.models.engines.staging import Shape, Staging
from freshrank.models.rankers.network import Minibatch, Network, Step

_HEADROOM = 1.25


class Capacity(NamedTuple):
    rows: int
    bags: int
    readings: int  # of embedding rows, in all the bags

    def fitting(self, minibatch: Minibatch) -> "Capacity":
        """This one if it will do. Growing takes a new capture, so it leaves room to grow on."""
        bags, readings = length(minibatch.bags), len(minibatch.bags.values)
        if bags <= self.bags and readings <= self.readings:
            return self
        return self._replace(
            bags=max(self.bags, int(_HEADROOM * bags)),
            readings=max(self.readings, int(_HEADROOM * readings)),
        )

    def shapes(self, minibatch: Minibatch) -> list[Shape]:
        """Of its `columns`."""
        shapes = [(self.rows, minibatch.dense.shape[1]), (self.bags,), (self.readings,)]
        if minibatch.sequences:
            kinds, _, history = minibatch.sequences.item.shape
            by_place = kinds, self.rows, history
            return [*shapes, (self.rows,), (self.rows,), by_place, by_place, (kinds, self.rows)]
        return [*shapes]


class GraphedEngine(GpuEngine):
    def __init__(self, network: Network, options: DeepOptions) -> None:
        super().__init__(network, options)
        rows = self.rows_at_once = options.minibatch
        self._capacity = Capacity(rows, rows * network.bags_per_row, readings=-1)  # nothing fits
        slopes = np.zeros((rows, network.outputs), np.float32)
        self._slopes = Staging([slopes.shape], [slopes], network.device)

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        return self.launch(minibatches).cpu().numpy(), self.step

    def launch(self, minibatches: Sequence[Minibatch]) -> Tensor:
        """Start the forward passes, and return where their logits will be."""
        capacity = reduce(Capacity.fitting, minibatches, self._capacity)
        if capacity != self._capacity:
            self._capture(capacity, minibatches[0])
        logits: list[Tensor] = []
        for minibatch in reversed(minibatches):  # the first must be the one left on the tape
            self._columns.send(minibatch.columns())
            self._replay_forward()
            logits.insert(0, self._tape.logits.detach()[: len(minibatch.dense)].clone())
        return torch.cat(logits)

    def step(self, slopes: Array) -> None:
        self._slopes.send([slopes])
        self._replay_update()

    def _capture(self, capacity: Capacity, example: Minibatch) -> None:
        network, (slopes,) = self.network, self._slopes.tensors
        self._columns = Staging(capacity.shapes(example), example.columns(), network.device)
        self._columns.send(example.columns())

        def warm_up() -> None:
            tape = self._record(network.inputs(*self._columns.tensors))
            self.adam.gradients((tape.logits * slopes).sum(), tape.means)

        def forward() -> None:
            self._tape = self._record(network.inputs(*self._columns.tensors))

        def update() -> None:
            self._update(self._tape, slopes)

        replays = graphs.capture(network.device, warm_up, forward, update)
        (self._replay_forward, self._replay_update), self._capacity = replays, capacity
