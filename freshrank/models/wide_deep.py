"""The deep half of Wide & Deep (Cheng et al., 2016); `ftrl.Wide` is the other half.

Departures: ids are hashed instead of admitted by count, a number's quantile is embedded like any
category, live counters join the dense inputs, and the layers train under Adam.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, Ragged
from freshrank.models.base import HEADS, Batch
from freshrank.models.dense import WIDTH as DENSE_WIDTH
from freshrank.models.fields import FIELDS, Bags
from freshrank.models.network import Network
from freshrank.models.options import DeepOptions

_BAGS = FIELDS + 3  # and the three sequences


class _Inputs(NamedTuple):
    dense: Array
    bags: Bags


class WideDeep(Network):
    """Mean embeddings of each field and the dense inputs, through ReLU layers."""

    def __init__(self, options: DeepOptions, device: torch.device) -> None:
        super().__init__(options, DENSE_WIDTH, options.embedding_size, device)
        widths = [DENSE_WIDTH + _BAGS * options.embedding_size, *options.layers]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(widths[-1], HEADS, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the wide part alone
        self.to(device)

    def inputs(self, batch: Batch, dense: Array) -> _Inputs:
        sequences = [
            Ragged.sized(np.count_nonzero(items, axis=1), items[items != 0])
            for items in batch.views.history.swapaxes(0, 1)
        ]
        return _Inputs(dense, Bags.of(batch, self.embeddings, sequences))

    def forward(self, inputs: _Inputs) -> Tensor:
        means = inputs.bags.means(self.embeddings)
        dense = self.whitening(self.tensor(inputs.dense))
        activations = torch.cat([dense, means.flatten(1)], dim=1)
        for layer in self.hidden:
            activations = layer(activations).relu_()
        logits: Tensor = self.output(activations)
        return logits
