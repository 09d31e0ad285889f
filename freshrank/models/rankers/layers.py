"""The layers that both built-in rankers end in."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from freshrank.models.rankers.inputs import Spec
from freshrank.schema.heads import BUILT_IN

_SHORTCUT_GAIN = 0.3  # it has many weights, and each of their steps moves the logit at once


class Layers(nn.Module):
    """ReLU layers, and an output that also reads their inputs, and `direct` other ones.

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
        self.shortcut = nn.Linear(inputs, outputs, bias=False)
        nn.init.zeros_(self.shortcut.weight)
        self.gate = nn.Linear(inputs, widths[1]) if gated and spec.layers else None

    def forward(self, deep: Tensor, *direct: Tensor) -> Tensor:
        """Each is [rows, its width]."""
        inputs = deep
        for depth, layer in enumerate(self.hidden):
            deep = layer(deep).relu_()
            if self.gate is not None and not depth:
                deep = 2 * self.gate(inputs).sigmoid_() * deep
        last = torch.cat([*direct, deep], 1) if direct else deep
        if deep.dtype == self.output.weight.dtype:
            return self._logits(last, inputs)
        with torch.autocast(deep.device.type, enabled=False):  # 8 bits would show in a probability
            return self._logits(last.float(), inputs.float())

    def _logits(self, last: Tensor, inputs: Tensor) -> Tensor:
        logits = nn.functional.linear(last, self.output.weight)
        return logits.addmm(inputs, self.shortcut.weight.T, alpha=_SHORTCUT_GAIN)
