"""The encoder f: mixture attention over a history, giving the vector that scores every item."""

import math
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array
from freshrank.models.nn.tensors import Column, rows_of
from freshrank.models.unirec.inputs import Sequences
from freshrank.models.unirec.noise import Noise, drop
from freshrank.models.unirec.pooling import DenseHistory, FusedHistory, History, Lookup
from freshrank.models.unirec.times import TimeViews, calendar_codes, time_rows

RECENCY = 0.5  # at first, attention falls off as this power of a click's place
RESIDUAL = 0.1  # a full residual would start as "the last click, and little else"
NORM_EPSILON = 0.02  # keeps a history of barely trained items from sounding sure of itself
QUERY_NORM = 3.0


class Places(NamedTuple, Generic[Column]):
    """The clicks of some histories, as rows of tables. Padding reads a row of zeros in each."""

    items: Column  # [histories, length]
    times: Column
    present: Column
    codes: Column  # with `hours`, what `TimeViews` builds its table from
    hours: Column


def places_of(sequences: Sequences, items: Array, options: UniRecOptions) -> Places[Array]:
    times, hours = time_rows(sequences)
    times *= options.interval_view or options.calendar_view
    return Places(np.ascontiguousarray(items), times, sequences.present, *calendar_codes(hours))


class MixtureAttention(nn.Module):
    """Each head mixes the scores of the item half with those of the time half.

    Keys and values are never formed: q·(K x) = (Kᵀq)·x, and Σ α (V x) = V Σ α x. So a lone query
    costs two passes over the history rather than two matrix products for each click.
    """

    halves: Tensor

    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        heads, width = options.heads, options.size + options.time_size
        self._mixes = options.mixture_attention
        self.query = nn.Parameter(torch.randn(heads, width, width // heads) / width**0.5)
        self.key = nn.Parameter(torch.randn(heads, width, width // heads) / width**0.5)
        # As the identity, an untrained encoder already averages the history's items.
        self.value = nn.Parameter(torch.stack(torch.eye(width).chunk(heads, 1)))
        self.mixture = nn.Parameter(torch.zeros(heads, 2))
        self.noise = nn.Parameter(torch.full((2,), 0.01))
        self.recency = nn.Parameter(-RECENCY * torch.arange(history).log1p().repeat(heads, 1))
        is_item = (torch.arange(width) < options.size).float()
        self.register_buffer("halves", torch.stack([h.outer(h) for h in (is_item, 1 - is_item)]))

    def forward(self, asking: Tensor, history: History, noise: Noise | None) -> Tensor:
        """`asking` holds the history's first places."""
        rows, queries, width = asking.shape
        heads, _, head_width = self.query.shape
        form, shares = self.query @ self.key.mT, self.mixture.softmax(1)
        if self._mixes:
            form = form * (shares @ self.halves.flatten(1)).view_as(form)
        probes = asking @ form.transpose(0, 1).flatten(1) * head_width**-0.5
        places = torch.arange(history.length, device=asking.device)
        biases = rows_of(self.recency.T, (places - places[:queries, None]).clamp(min=0)).mT
        if self._mixes and noise:  # a mixture of two Gaussians' draws is one Gaussian's
            draws = noise.normal(rows, *biases.shape)
            spreads = (shares * self.noise).norm(dim=1, keepdim=True)
            biases = biases.addcmul(draws, spreads, value=head_width**-0.5)
        pooled = history.pool(probes.view(rows, queries, heads, width), biases).flatten(0, 1)
        return (pooled.transpose(0, 1) @ self.value).transpose(0, 1).reshape(rows, queries, width)


class Block(nn.Module):
    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        width = options.size + options.time_size
        self._dropout = options.dropout
        self.attention = MixtureAttention(options, history)
        self.residual = nn.Parameter(torch.full((width,), RESIDUAL))
        self.norm = nn.LayerNorm(width, eps=NORM_EPSILON)
        self.expand, self.contract = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.zeros_(self.contract.weight)
        nn.init.zeros_(self.contract.bias)

    def forward(self, history: History, queries: int, noise: Noise | None) -> Tensor:
        asking = history.first(queries)
        attended = self.attention(asking, history, noise)
        normed: Tensor = self.norm(attended.addcmul(self.residual, asking))
        change: Tensor = self.contract(drop(self.expand(normed).relu(), self._dropout, noise))
        return normed + change


class Encoder(nn.Module):
    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        width = options.size + options.time_size
        self._options = options
        self.times = TimeViews(options.time_size)
        self.positions = nn.Parameter(torch.zeros(history, width))
        self.blocks = nn.ModuleList(Block(options, history) for _ in range(options.blocks))
        self.output = nn.Parameter(torch.eye(width, options.size))

    def forward(
        self, vectors: Tensor, places: Places[Tensor], noise: Noise | None = None
    ) -> Tensor:
        """`noise` is for training."""
        *earlier, last = self.blocks
        history = self._history(vectors, places, noise)
        for block in earlier:
            history = DenseHistory(block(history, history.length, noise), places.present)
        encoded: Tensor = last(history, 1, noise).squeeze(1)
        return encoded @ self.output * (QUERY_NORM / math.sqrt(self._options.size))

    def _history(self, vectors: Tensor, places: Places[Tensor], noise: Noise | None) -> History:
        options, present = self._options, places.present
        items = Lookup(vectors, places.items)
        times = Lookup(self.times(places.codes, places.hours), places.times)
        if options.blocks == 1 and not options.dropout and vectors.is_cpu:
            return FusedHistory(items, times, self.positions, present)
        x = torch.cat([items.gather(), times.gather()], 2) + self.positions[: present.shape[1]]
        return DenseHistory(drop(x, options.dropout, noise), present)
