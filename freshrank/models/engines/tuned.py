"""The graphs, around a compiled network in bfloat16."""

import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.rankers.network import Inputs, Network


class TunedEngine(GraphedEngine):
    def __init__(self, network: Network, options: DeepOptions) -> None:
        super().__init__(network, options)
        cuda = network.device.type == "cuda"
        self.bfloat16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self.compiled = torch.compile(network) if cuda else network

    def _logits(self, inputs: Inputs, means: Tensor) -> Tensor:
        for column in (means, *inputs.bags):  # so that a greater capacity compiles nothing anew
            torch._dynamo.maybe_mark_dynamic(column, 0)
        # A cached cast would be left out of the graph, and the weights in it would never change.
        precision = torch.autocast(
            "cuda" if means.is_cuda else "cpu", torch.bfloat16, self.bfloat16, cache_enabled=False
        )
        with precision:
            logits: Tensor = self.compiled(inputs, means)
        return logits
