"""The layers that both built-in rankers end in."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from freshrank.models.rankers.inputs import Spec
from freshrank.schema.heads import BUILT_IN


class Layers(nn.Module):
    """ReLU layers, and an output that also reads `direct` other inputs."""

    def __init__(self, spec: Spec, inputs: int, outputs: int, direct: int = 0) -> None:
        super().__init__()
        widths = [inputs, *spec.layers]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(direct + widths[-1], outputs, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the linear models alone
        nn.init.zeros_(self.output.weight[len(BUILT_IN) : spec.heads])

    def forward(self, deep: Tensor, *direct: Tensor) -> Tensor:
        """Each is [rows, its width]."""
        for layer in self.hidden:
            deep = layer(deep).relu_()
        last, weight = torch.cat([*direct, deep], 1) if direct else deep, self.output.weight
        if deep.dtype == weight.dtype:
            return nn.functional.linear(last, weight)
        with torch.autocast(deep.device.type, enabled=False):  # 8 bits would show in a probability
            return nn.functional.linear(last.float(), weight)
