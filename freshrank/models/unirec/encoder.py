"""The encoder f: mixture attention over a history, giving the vector that scores every item."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.models.unirec.inputs import Sequences
from freshrank.models.unirec.options import UniRecOptions
from freshrank.models.unirec.times import TimeViews

# Training passes a generator for its noise and dropout; torch's global one is never touched.
Noise = np.random.Generator | None

RECENCY = 0.5  # at first, attention falls off as this power of a click's place
RESIDUAL = 0.1  # a full residual would start as "the last click, and little else"
NORM_EPSILON = 0.02  # keeps a history of barely trained items from sounding sure of itself
QUERY_NORM = 3.0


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

    def forward(self, x: Tensor, queries: int, hidden: Tensor, noise: Noise) -> Tensor:
        """Attend from the first `queries` places. `hidden` is [rows, queries, length]."""
        rows, length, width = x.shape
        heads, _, head_width = self.query.shape
        form, shares = self.query @ self.key.mT, self.mixture.softmax(1)
        if self._mixes:
            form = form * (shares @ self.halves.flatten(1)).view_as(form)
        probes = x[:, :queries] @ form.transpose(0, 1).flatten(1)
        scores = (probes.view(rows, -1, width) @ x.mT).view(rows, queries, heads, length)
        if self._mixes and noise:  # a mixture of two Gaussians' draws is one Gaussian's
            draws = torch.from_numpy(noise.standard_normal(scores.shape, np.float32)).to(x)
            scores = scores + draws * (shares * self.noise).norm(dim=1, keepdim=True)
        places = torch.arange(length, device=x.device)
        recency = self.recency[:, (places - places[:queries, None]).clamp(min=0)].transpose(0, 1)
        scores = torch.add(recency, scores, alpha=head_width**-0.5)
        weights = scores.masked_fill(hidden[:, :, None], -torch.inf).softmax(3)
        pooled = (weights.view(rows, -1, length) @ x).view(-1, heads, width)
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

    def forward(self, x: Tensor, queries: int, hidden: Tensor, noise: Noise) -> Tensor:
        attended = self.attention(x, queries, hidden[:, :queries], noise)
        normed: Tensor = self.norm(attended + self.residual * x[:, :queries])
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

    def forward(self, items: Tensor, sequences: Sequences, noise: Noise = None) -> Tensor:
        """`items` holds each click's vector, and zeros on padding."""
        options, (rows, length, _) = self._options, items.shape
        if options.interval_view or options.calendar_view:
            times = self.times(sequences)
        else:
            times = items.new_zeros(rows, length, options.time_size)
        x = drop(torch.cat([items, times], 2) + self.positions[:length], options.dropout, noise)

        # A place sees itself and older clicks. An empty history is thus one blank click.
        places = np.arange(length)
        asking = places[: length if options.blocks > 1 else 1, None]
        visible = (sequences.present[:, None] & (places > asking)) | (places == asking)
        hidden = torch.as_tensor(~visible, device=x.device)
        for number, block in enumerate(self.blocks, 1):
            x = block(x, 1 if number == options.blocks else length, hidden, noise)
        return x[:, 0] @ self.output * (QUERY_NORM / math.sqrt(options.size))


def drop(x: Tensor, share: float, noise: Noise) -> Tensor:
    """Dropout from random bytes, which on a CPU cost a tenth of torch's draws."""
    if not (noise and share):
        return x
    cut = int(256 * share)
    kept = np.frombuffer(noise.bytes(x.numel()), np.uint8).reshape(x.shape) >= cut
    return x * torch.from_numpy(kept * np.float32(256 / (256 - cut))).to(x)
