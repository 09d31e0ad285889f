"""The deep half of Wide & Deep (Cheng et al., 2016); `ftrl.Wide` is the other half.

Departures: ids are hashed instead of admitted by count, a number's quantile is embedded like any
category, live counters join the dense inputs, and the layers train under Adam.
"""

import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array
from freshrank.models.features.dense import WIDTH as DENSE_WIDTH
from freshrank.models.features.fields import FIELDS, field_bags
from freshrank.models.rankers.network import Inputs, Minibatch, Network
from freshrank.schema.features import Batch

_SEQUENCES = 3


class WideDeep(Network):
    """Mean embeddings of each field and sequence, and the dense inputs, through ReLU layers."""

    bags_per_row = FIELDS + _SEQUENCES

    def __init__(self, options: DeepOptions, device: torch.device) -> None:
        super().__init__(options, DENSE_WIDTH, options.embedding_size, device)
        inputs = DENSE_WIDTH + self.bags_per_row * options.embedding_size
        self.add_layers([inputs, *options.layers], direct=0)

    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        bags = field_bags(batch, rows, self.embeddings.rows, _SEQUENCES)
        return Minibatch(dense.take(rows, axis=0), bags)

    def forward(self, inputs: Inputs, means: Tensor) -> Tensor:
        rows = len(inputs.dense)
        embedded = means[: rows * self.bags_per_row].view(rows, -1)
        return self.logits(inputs.dense, [embedded], [])
