"""The two attentions of the Deep Feedback Network.

Histories come once for each distinct user. `owner` names the history of each target, and is None
when every target has its own.
"""

import math

import torch
from torch import Tensor, nn

# Added to the scores of padding. Its exponential is 0, but unlike -inf it never yields a NaN.
_MASKED = -1e9


def _spread(values: Tensor, owner: Tensor | None) -> Tensor:
    return values if owner is None else values.index_select(0, owner)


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

    def forward(
        self, target: Tensor, history: Tensor, present: Tensor, owner: Tensor | None = None
    ) -> Tensor:
        """`target` is [targets, size]; `present` is 1 for a behaviour and 0 for padding."""
        if owner is None:
            total = self._plain(target, history, present)
        else:
            total = self._shared(target, history, present, owner)
        joined: Tensor = self.join(total.flatten(1) / _spread(1 + present.sum(1, True), owner))
        return joined

    def of_target(
        self, target: Tensor, history: Tensor, present: Tensor, owner: Tensor | None = None
    ) -> Tensor:
        """The target's own row of weights, over the history alone, averaged over the heads."""
        (q, _, _), (_, k, _) = self._split(target[:, None]), self._split(history)
        present = _spread(present, owner)[:, None, None]
        padding = (1 - present) * _MASKED + self.recency[:, :, 1 : 1 + present.shape[-1]]
        weights = (q @ _spread(k, owner).mT * self._scale + padding).softmax(-1) * present
        return weights.mean(1)[:, 0]

    def _plain(self, target: Tensor, history: Tensor, present: Tensor) -> Tensor:
        q, k, v = self._split(torch.cat([target[:, None], history], 1))
        present = nn.functional.pad(present, (1, 0), value=1)[:, None, None]
        bias = (1 - present) * _MASKED + self.recency[:, :, : present.shape[-1]]
        weights = (k @ (q * self._scale).mT + bias.mT).softmax(-2)
        return ((weights * present).sum(-1, True) * v).sum(2)

    def _shared(self, target: Tensor, history: Tensor, present: Tensor, owner: Tensor) -> Tensor:
        """The same sum, with the work that is quadratic in the length done once for each user.

        A target adds one term to the softmax of each history row, so that row's output moves
        from what it was without the target towards the target's value, by that term's share.
        """
        q, k, v = self._split(history)
        present = present[:, None, None]
        padding = (1 - present) * _MASKED + self.recency[:, :, 1 : 1 + present.shape[-1]]
        scores = q @ k.mT * self._scale + padding
        alone, log_z = scores.softmax(-1) @ v, scores.logsumexp(-1)[:, :, None]

        q, k, v, alone, log_z, present, padding = (
            _spread(part, owner) for part in (q, k, v, alone, log_z, present, padding)
        )
        q_t, k_t, v_t = self._split(target[:, None])
        q_t, first = q_t * self._scale, self.recency[:, :, :1]
        share = torch.sigmoid(k_t @ q.mT * self._scale + first - log_z) * present
        own = torch.cat([(q_t * k_t).sum(-1, True) + first, q_t @ k.mT + padding], -1).softmax(-1)
        to_target = own[..., :1] + share.sum(-1, True)
        return (to_target * v_t + own[..., 1:] @ v + (present - share) @ alone)[:, :, 0]

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [sequences, heads, length, size / heads]."""
        projected: Tensor = self.project(rows).unflatten(-1, (3, self.heads, -1))
        return tuple(part.transpose(1, 2) for part in projected.unbind(2))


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

    def forward(
        self, summary: Tensor, unclicks: Tensor, present: Tensor, owner: Tensor | None = None
    ) -> Tensor:
        # The first layer, on a ‖ b ‖ a−b ‖ a⊙b, in parts: only the product needs every pair.
        on_a, on_b, on_difference, on_product = self.hidden.weight.chunk(4, 1)
        of_summary = nn.functional.linear(summary, on_a + on_difference, self.hidden.bias)
        of_unclicks = _spread(nn.functional.linear(unclicks, on_b - on_difference), owner)
        unclicks, present = _spread(unclicks, owner), _spread(present, owner)
        hidden = nn.functional.linear(summary[:, None] * unclicks, on_product)
        hidden = hidden.add_(of_unclicks).add_(of_summary[:, None]).relu_()
        scores = hidden @ self.output.weight[0] * self._scale + (1 - present) * _MASKED
        weights = scores.softmax(1) * present  # an empty sequence gives zeros
        return (weights[:, :, None] * unclicks).sum(1)
