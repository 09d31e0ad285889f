"""The deep half of Wide & Deep (Cheng et al., 2016); `ftrl.Wide` is the other half.

Departures: ids are hashed instead of admitted by count, a number's quantile is embedded like any
category, live counters join the dense inputs, the output also reads the inputs, and the layers
train under Adam.
"""

from dataclasses import replace

import torch
from torch import Tensor

from freshrank.models.rankers.base import Inputs, Ranker, Spec
from freshrank.models.rankers.layers import Layers


class WideDeep(Ranker):
    """The dense inputs, and the mean embedding of each field and sequence, through ReLU layers."""

    same_in_training = True

    @classmethod
    def adjust(cls, spec: Spec) -> Spec:
        return replace(spec, pooled=True)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.layers = Layers(spec, spec.dense_width + spec.fields * spec.embedding_size, spec.heads)

    def forward(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.layers(torch.cat([inputs.dense, inputs.fields.flatten(1)], 1))
        return logits
