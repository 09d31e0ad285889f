"""Rankers such as a user might write, each with something that is hard for a CUDA graph."""

import torch
from torch import nn

from freshrank import Ranker


class Normalised(Ranker):
    """BatchNorm, a buffer that is replaced, an unused and a frozen parameter, and its own loss."""

    def __init__(self, spec):
        super().__init__(spec)
        width = spec.dense_width + (spec.fields + 4) * spec.embedding_size
        self.hidden = nn.Sequential(nn.Linear(width, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh())
        self.output = nn.Linear(32, spec.heads)
        self.unused = nn.Linear(3, 3)
        self.frozen = nn.Parameter(torch.rand(32), requires_grad=False)
        self.register_buffer("rows_seen", torch.tensor(0))

    def forward(self, inputs):
        if self.training:
            self.rows_seen = self.rows_seen + len(inputs.dense)
        sums = inputs.sequences.sum(2).flatten(1) / self.spec.history
        parts = [inputs.dense, inputs.fields.flatten(1), inputs.target, sums]
        hidden = self.hidden(torch.cat(parts, 1))
        self.penalty = 0.01 * hidden.square().sum()
        return self.output(hidden * self.frozen)

    def loss(self, logits, labels):
        return super().loss(logits, labels).sum() + self.penalty


class Dropping(Normalised):
    def __init__(self, spec):
        super().__init__(spec)
        self.hidden.append(nn.Dropout(0.1))


class Waiting(Normalised):
    """It reads a value back, which no graph can."""

    def forward(self, inputs):
        return super().forward(inputs) * (self.frozen.sum().item() > 0)
