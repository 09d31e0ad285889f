"""The layers that both built-in rankers end in."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from freshrank.models.rankers.inputs import Spec
from freshrank.schema.heads import BUILT_IN


class Layers(nn.Module):
    """ReLU layers, and an output that also reads `direct` other inputs.

    If `gated`, a second reading of the inputs scales each unit of the first layer by 0 to 2. That
    finds products of inputs, such as a rate times its count, in fewer steps than ReLUs do.
    """

    def __init__(
        self, spec: Spec, inputs: int, outputs: int, direct: int = 0, *, gated: bool = False
    ) -> None:
        super().__init__()
        widths = [inputs, *spec.layers]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(direct + widths[-1], outputs, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the linear models alone
        nn.init.zeros_(self.output.weight[len(BUILT_IN) : spec.heads])
        self.gate = nn.Linear(inputs, widths[1]) if gated and spec.layers else None

    def forward(self, deep: Tensor, *direct: Tensor) -> Tensor:
        """Each is [rows, its width]."""
        inputs = deep
        for depth, layer in enumerate(self.hidden):
            deep = layer(deep).relu_()
            if self.gate is not None and not depth:
                deep = 2 * self.gate(inputs).sigmoid_() * deep
        last, weight = torch.cat([*direct, deep], 1) if direct else deep, self.output.weight
        if deep.dtype == weight.dtype:
            return nn.functional.linear(last, weight)
        with torch.autocast(deep.device.type, enabled=False):  # 8 bits would show in a probability
            return nn.functional.linear(last.float(), weight)
