"""The two attentions of the Deep Feedback Network. `present` is false on a sequence's padding."""

import math

import torch
from torch import Tensor, nn

# Added to the scores of padding. Its exponential is 0, but unlike -inf it never yields a NaN.
MASKED = -1e9
_ALIGNMENT = 8  # a GPU's fastest matrix products need sizes that are multiples of this


class SelfAttention(nn.Module):
    """Multi-head self-attention over a target and one sequence, averaged over their rows."""

    def __init__(self, size: int, heads: int, length: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(size, 3 * size, bias=False)  # queries, keys and values
        self.join = nn.Linear(size, size, bias=False)
        with torch.no_grad():  # begin by attending to what is alike, and passing it on unchanged
            self.project.weight.mul_(0.1).add_(torch.eye(size).repeat(3, 1))
            self.join.weight.mul_(0.1).add_(torch.eye(size))
        self._scale = 1 / math.sqrt(size)
        # Added to the score of each key by its place, the target's first. Newer ones begin ahead.
        places = torch.arange(length + 1.0)
        slopes = 0.3 / torch.arange(1.0, heads + 1)[:, None, None]
        self.recency = nn.Parameter(-slopes * places - 2 * (places == 0))

    def forward(self, target: Tensor, history: Tensor, present: Tensor) -> Tensor:
        """`target` is [rows, size], and `history` [rows, length, size].

        No queries, keys or values are made. A head's scores are X·(QᵀK)·Xᵀ, and as only the mean
        of its rows is wanted, the weights are averaged first, and V is applied last. At such short
        lengths that is faster than torch's fused attention.
        """
        pad, spare = nn.functional.pad, -self.recency.shape[2] % _ALIGNMENT
        places = pad(torch.cat([target[:, None], history], 1), (0, 0, 0, spare))
        present = pad(pad(present, (1, 0), value=True), (0, spare))
        scores = self._scores(places, places) + pad(self.recency, (0, spare))[:, 0]
        weights = scores.where(present[:, None, None], MASKED).softmax(3)
        shares = (weights * present[:, :, None, None]).sum(1) / present.sum(1)[:, None, None]
        _, _, values = self._projections()
        means = torch.einsum("rhs,hvs->rhv", shares @ places, values)
        joined: Tensor = self.join(means.flatten(1))
        return joined

    def of_target(self, target: Tensor, history: Tensor, present: Tensor) -> Tensor:
        """The target's own row of weights, over the history alone, averaged over the heads."""
        scores = self._scores(target[:, None], history)[:, 0] + self.recency[:, 0, 1:]
        return scores.where(present[:, None], MASKED).softmax(2).mean(1) * present

    def _scores(self, asking: Tensor, asked: Tensor) -> Tensor:
        """[rows, places asking, heads, places asked]"""
        queries, keys, _ = self._projections()
        probes = nn.functional.linear(asking, (keys.mT @ queries * self._scale).flatten(0, 1))
        by_place_and_head = probes.view(len(asked), asking.shape[1] * self.heads, asked.shape[2])
        return torch.unflatten(by_place_and_head @ asked.mT, 1, (-1, self.heads))

    def _projections(self) -> tuple[Tensor, ...]:
        """Q, K and V, each [heads, size / heads, size]."""
        return torch.unflatten(self.project.weight, 0, (3, self.heads, -1)).unbind()


class ExternalAttention(nn.Module):
    """Pools the unclicks by how each relates to a summary of the clicks, or of the dislikes."""

    def __init__(self, size: int, units: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(4 * size, units)
        self.output = nn.Linear(units, 1, bias=False)  # a softmax would cancel a bias
        with torch.no_grad():  # one unit begins by favouring the unclicks that are like the summary
            self.hidden.weight[0] = torch.arange(4 * size) >= 3 * size
            self.output.weight[0, 0] = math.sqrt(size)
        self._scale = 1 / math.sqrt(size)

    def forward(self, summary: Tensor, unclicks: Tensor, present: Tensor) -> Tensor:
        # The first layer, on a ‖ b ‖ a−b ‖ a⊙b, in parts: only the product needs every pair.
        on_a, on_b, on_difference, on_product = self.hidden.weight.chunk(4, 1)
        hidden = (
            nn.functional.linear(summary, on_a + on_difference, self.hidden.bias)[:, None]
            + nn.functional.linear(unclicks, on_b - on_difference)
            + nn.functional.linear(summary[:, None] * unclicks, on_product)
        )
        scores = (hidden.relu() * self.output.weight[0]).sum(2) * self._scale
        weights = scores.where(present, MASKED).softmax(1) * present  # none gives zeros
        return (weights[:, :, None] * unclicks).sum(1)
