"""The deep half of Wide & Deep (Cheng et al., 2016); `ftrl.Wide` is the other half.

Departures: ids are hashed instead of admitted by count, a number's quantile is embedded like any
category, live counters join the dense inputs, and the layers train under Adam.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from freshrank.columns import Array
from freshrank.models.base import HEADS, Batch
from freshrank.models.dense import WIDTH as DENSE_WIDTH
from freshrank.models.fields import FIELDS, field_bags
from freshrank.models.network import Inputs, Minibatch, Network
from freshrank.models.options import DeepOptions

_SEQUENCES = 3


class WideDeep(Network):
    """Mean embeddings of each field and sequence, and the dense inputs, through ReLU layers."""

    bags_per_row = FIELDS + _SEQUENCES

    def __init__(self, options: DeepOptions, device: torch.device) -> None:
        super().__init__(options, DENSE_WIDTH, options.embedding_size, device)
        widths = [DENSE_WIDTH + self.bags_per_row * options.embedding_size, *options.layers]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(widths[-1], HEADS, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the wide part alone
        self.to(device)

    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        bags = field_bags(batch, rows, self.embeddings.rows, _SEQUENCES)
        return Minibatch(dense.take(rows, axis=0), bags)

    def forward(self, inputs: Inputs, means: Tensor) -> Tensor:
        rows = len(inputs.dense)
        embedded = means[: rows * self.bags_per_row].view(rows, -1)
        activations = torch.cat([self.whitening(inputs.dense), embedded], dim=1)
        for layer in self.hidden:
            activations = layer(activations).relu()
        return self.logits(activations)
