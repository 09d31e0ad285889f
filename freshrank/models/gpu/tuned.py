"""The same step as two CUDA graphs: the forward pass, and the backward pass with the updates.

Between them the host reads the logits, which FTRL needs, and sends back their slopes. That is the
step's only wait. The second graph runs while the host gathers and sends the next minibatch.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from freshrank.columns import Array
from freshrank.models.gpu.engine import GpuEngine
from freshrank.models.gpu.padding import Capacity, padded, padded_columns
from freshrank.models.gpu.streams import CudaStreams, InOrder
from freshrank.models.network import Inputs, Minibatch, Network, Step
from freshrank.models.options import DeepOptions

# Of the fused kernels, only this one has a gradient for the bias. The other takes any size.
_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TunedEngine(GpuEngine):
    def __init__(self, network: Network, options: DeepOptions) -> None:
        super().__init__(network, options)
        device, rows = network.device, options.minibatch
        cuda = device.type == "cuda"
        self.rows_at_once = rows
        self.bfloat16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self.streams = CudaStreams(device) if cuda else InOrder()
        self.compiled = torch.compile(network) if cuda else network
        self._capacity = Capacity(rows, rows * network.bags_per_row, readings=1)
        self._columns: list[Tensor] = []
        self._slopes = torch.zeros(rows, network.outputs, device=device)

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        return self.launch(minibatches).cpu().numpy(), self.step

    def launch(self, minibatches: Sequence[Minibatch]) -> Tensor:
        """Start the forward passes, and return where their logits will be."""
        capacity = reduce(Capacity.fitting, minibatches, self._capacity)
        logits: list[Tensor] = []
        for minibatch in reversed(minibatches):  # the first must be the one left on the tape
            columns = padded_columns(minibatch, capacity, self.streams.pinned)
            if capacity != self._capacity or not self._columns:
                self._capture(columns)
                self._capacity = capacity
            self.streams.send(columns, self._columns)
            self._replay_forward()
            logits.insert(0, self._tape.logits.detach()[: len(minibatch.dense)].clone())
        return torch.cat(logits)

    def step(self, slopes: Array) -> None:
        self.streams.send([padded(slopes, len(self._slopes), self.streams.pinned)], [self._slopes])
        self._replay_update()

    def _capture(self, example: list[Tensor]) -> None:
        self._columns = [column.to(self.network.device, copy=True) for column in example]

        def warm_up() -> None:
            self._gradients(self._record(self.network.inputs(*self._columns)), self._slopes)

        def forward() -> None:
            self._tape = self._record(self.network.inputs(*self._columns))

        def update() -> None:
            self._update(self._tape, self._slopes)

        self._replay_forward, self._replay_update = self.streams.capture(warm_up, forward, update)

    def _logits(self, inputs: Inputs, means: Tensor) -> Tensor:
        # A cached cast would be left out of the graph, and the weights in it would never change.
        precision = torch.autocast(
            "cuda" if means.is_cuda else "cpu", torch.bfloat16, self.bfloat16, cache_enabled=False
        )
        with precision, sdpa_kernel(_ATTENTION):
            logits: Tensor = self.compiled(inputs, means)
        return logits
