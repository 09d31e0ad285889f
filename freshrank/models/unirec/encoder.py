"""The encoder f: mixture attention over a history, giving the vector that scores every item.

Histories begin with the newest click, so a position sees itself and the positions after it.
"""

import math
from typing import Generic, NamedTuple

import torch
from torch import Tensor, nn

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array
from freshrank.models.nn.tensors import Column, rows_of
from freshrank.models.unirec.inputs import Sequences
from freshrank.models.unirec.noise import Noise, drop
from freshrank.models.unirec.times import Dates, TimeViews, dates_of, time_rows

MASKED = -1e9  # a score that softmax gives no weight, and that is still finite
RECENCY = 0.5  # at first, attention falls off as this power of a click's position
RESIDUAL = 0.1  # a full residual would start as "the last click, and little else"
NORM_EPSILON = 0.02  # keeps a history of barely trained items from sounding sure of itself
QUERY_NORM = 3.0


class Timeline(NamedTuple, Generic[Column]):
    """When the clicks of some histories happened. Zeros may be added along any axis."""

    times: Column  # [histories, length] rows of the table that `TimeViews` builds from `dates`
    visible: Column  # [histories, length] bool; an empty history is one blank click
    dates: Dates[Column]


def timeline_of(sequences: Sequences, options: UniRecOptions) -> Timeline[Array]:
    times, hours = time_rows(sequences)
    times *= options.interval_view or options.calendar_view
    visible = sequences.present.copy()
    visible[:, 0] = True
    return Timeline(times, visible, dates_of(hours))


class MixtureAttention(nn.Module):
    """Attention in which each head mixes the scores of the item half with those of the time half.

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
        halves = torch.stack([half.outer(half) for half in (is_item, 1 - is_item)])
        self.register_buffer("halves", halves.flatten(1))

    def forward(self, asking: Tensor, x: Tensor, visible: Tensor, noise: Noise | None) -> Tensor:
        """`x` is [histories, length, width]. `asking` and the result are its first positions."""
        (rows, queries, width), length = asking.shape, x.shape[1]
        heads, _, head_width = self.query.shape
        form, shares = self.query.bmm(self.key.mT), self.mixture.softmax(1)
        if self._mixes:
            form = form * shares.mm(self.halves).view_as(form)
        probes = (asking @ form.transpose(0, 1).flatten(1)).view(rows, queries * heads, width)

        biases, scale = self.recency[:, :length], head_width**-0.5
        if queries > 1:  # each position has the same biases, begun at itself
            shifted = nn.functional.pad(biases, (queries - 1, 0), value=MASKED).unfold(1, length, 1)
            biases = shifted.flip(1).transpose(0, 1).flatten(0, 1)
        if self._mixes and noise:  # a mixture of two Gaussians' draws is one Gaussian's
            spreads = (shares * self.noise).norm(dim=1, keepdim=True).repeat(queries, 1)
            biases = biases.addcmul(noise.normal(rows, *biases.shape), spreads, value=scale)
        # With x on the left, its gradient comes out in x's own layout.
        scores = biases.add(x.bmm(probes.mT).mT, alpha=scale).where(visible[:, None], MASKED)
        pooled = scores.softmax(2).bmm(x).view(rows * queries, heads, width)
        return pooled.transpose(0, 1).bmm(self.value).transpose(0, 1).reshape(rows, queries, width)


class Block(nn.Module):
    """Mixture attention with a gated residual, and then a feed-forward layer."""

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

    def forward(self, asking: Tensor, x: Tensor, visible: Tensor, noise: Noise | None) -> Tensor:
        attended = self.attention(asking, x, visible, noise)
        normed: Tensor = self.norm(attended.addcmul(self.residual, asking))
        change: Tensor = self.contract(drop(self.expand(normed).relu(), self._dropout, noise))
        return normed + change


class Encoder(nn.Module):
    """From click histories to queries, in training and in serving, on any device."""

    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        width = options.size + options.time_size
        self._dropout = options.dropout
        self._scale = QUERY_NORM / math.sqrt(options.size)
        self.times = TimeViews(options.time_size)
        self.positions = nn.Parameter(torch.zeros(history, width))
        self.blocks = nn.ModuleList(Block(options, history) for _ in range(options.blocks))
        self.output = nn.Parameter(torch.eye(width, options.size))

    def forward(
        self, items: Tensor, timeline: Timeline[Tensor], noise: Noise | None = None
    ) -> Tensor:
        """[histories, size] from the clicks' vectors, [histories, length, size].

        `noise` is for training.
        """
        times, visible, dates = timeline
        x = torch.cat([items, rows_of(self.times(dates), times)], 2)
        x = drop(x.add_(self.positions[: x.shape[1]]), self._dropout, noise)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, x, visible, noise)
        encoded: Tensor = last(x[:, :1].contiguous(), x, visible, noise)  # only the newest is read
        return encoded.squeeze(1).mm(self.output) * self._scale
