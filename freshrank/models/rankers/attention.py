"""The two attentions of the Deep Feedback Network.

Both work on groups of `width` rows that share a history, and run several modules at once, since
at these sizes an operation costs more to launch than to do. A mask is false on padding.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Added to the scores of padding. Its exponential is 0, but unlike -inf it never yields a NaN.
MASKED = -1e9
_LN_2 = math.log(2)


class SelfAttention(nn.Module):
    """The weights of a multi-head self-attention over a target and one sequence."""

    def __init__(self, size: int, heads: int, length: int) -> None:
        super().__init__()
        self.project = nn.Linear(size, 3 * size, bias=False)  # queries, keys and values
        self.join = nn.Linear(size, size, bias=False)
        with torch.no_grad():  # begin by attending to what is alike, and passing it on unchanged
            self.project.weight.mul_(0.1).add_(torch.eye(size).repeat(3, 1))
            self.join.weight.mul_(0.1).add_(torch.eye(size))
        # Added to each key's score by its position, the target's first. Newer ones begin ahead.
        positions = torch.arange(length + 1.0)
        decays = 0.3 / torch.arange(1.0, heads + 1)[:, None, None]
        self.recency = nn.Parameter(-decays * positions - 2 * (positions == 0))


class SelfAttentions:
    """Several of them, each for its own sequence, with their weights multiplied together.

    No queries, keys or values are made. A head's score is query·(QᵀK)·key, and as only the mean of
    the outputs is wanted, the attention weights are averaged first, and V is applied last.
    """

    def __init__(self, modules: Sequence[SelfAttention]) -> None:
        heads, size = len(modules[0].recency), modules[0].join.in_features
        projections = torch.stack([module.project.weight for module in modules])
        queries, keys, values = projections.view(len(modules), 3, heads, -1, size).unbind(1)
        joins = torch.stack([module.join.weight for module in modules])
        self._heads = heads
        self._bilinear = queries.mT @ keys / math.sqrt(size)  # [sequences, heads, size, size]
        self._outputs = (values.mT @ joins.mT.unflatten(1, (heads, -1))).flatten(1, 2)
        self._recency = torch.stack([module.recency for module in modules]).transpose(1, 2)

    def __call__(self, target: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        """The mean output over each target and its history, [sequences, groups, width, size].

        `target` is [groups, width, size], `history` [sequences, groups, length, size], and `mask`
        [sequences, groups, length].

        Attention within a history is worked out once. A target is one more key in each of its
        softmaxes, and takes the share σ(its score − the log of their sum). That is exact, and
        linear in the length.
        """
        count, groups, length, size = history.shape
        width, heads, cases = target.shape[1], self._heads, count * groups
        on_target, on_history = self._biases(mask)
        items, present = history.flatten(0, 1), mask.view(cases, 1, 1, length).to(history.dtype)

        # [cases, keys, heads, queries]. Torch's exp is slow on padding, and its exp2 is not.
        as_keys = history.flatten(1, 2) @ (self._bilinear.flatten(1, 2).mT / _LN_2)
        scores = (as_keys.view(cases, -1, size) @ items.mT).view(cases, length, heads, length)
        scores = scores + (on_history / _LN_2).view(cases, heads, length, 1).transpose(1, 2)
        top = scores.detach().amax(1, keepdim=True)
        weights = scores.sub_(top).exp2_()
        sums = weights.sum(1, keepdim=True)

        # [sequences, groups, width, heads, length] from here on, or with the first two as one.
        as_key, as_query, to_itself = self._target_scores(target, history)
        log_sums = torch.add(sums.log(), top, alpha=_LN_2)
        taken = ((as_key + on_target).flatten(0, 1) - log_sums).sigmoid() * present
        own = torch.cat([to_itself + on_target, as_query + on_history], 4).softmax(4).flatten(0, 1)
        of_target, of_history = own.split([1, length], 3)

        # Each head's queries weigh only that head's weights, so that one product serves all heads.
        by_head = torch.eye(heads, dtype=sums.dtype, device=sums.device)[:, :, None]
        left = (((present - taken) / sums)[:, :, None] * by_head).view(cases, -1, heads * length)
        shares = torch.baddbmm(of_history.flatten(1, 2), left, weights.flatten(2).mT)
        pooled = (shares @ items).view(count, groups, width, heads, size)
        of_target = (of_target + taken.sum(3, keepdim=True)).view(count, groups, width, heads, 1)
        pooled = torch.addcmul(pooled, of_target, target[:, :, None])
        outputs = pooled.view(count, groups * width, -1) @ self._outputs
        totals = present.view(count, groups, 1, length).sum(3, keepdim=True) + 1
        return outputs.view(count, groups, width, size) / totals

    def of_target(self, target: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        """The target's own weights over the history alone, averaged over the heads:
        [sequences, groups, width, length]."""
        scores = self._target_scores(target, history)[1] + self._biases(mask)[1]
        return scores.softmax(4).mean(3) * mask[:, :, None]

    def _biases(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the score of the target as a key, and to those of the history."""
        length, recency = mask.shape[2], self._recency[:, None]
        on_target, on_history, _ = recency.split([1, length, recency.shape[4] - 1 - length], 4)
        return on_target, on_history.where(mask[:, :, None, None], MASKED)

    def _target_scores(self, target: Tensor, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As the key for each item's query, as the query for each item's key, and with itself."""
        count, groups, length, size = history.shape
        both_ways = torch.cat([self._bilinear, self._bilinear.mT], 1).flatten(1, 2)
        probes = torch.bmm(target.view(1, -1, size).expand(count, -1, -1), both_ways.mT)
        scores = probes.view(count * groups, -1, size) @ history.flatten(0, 1).mT
        as_key, as_query = scores.view(count, groups, -1, 2 * self._heads, length).chunk(2, 3)
        own = probes.view(count, groups, -1, 2 * self._heads, size)[:, :, :, : self._heads]
        return as_key, as_query, (own * target[:, :, None]).sum(4, keepdim=True)


class ExternalAttention(nn.Module):
    """The weights of an attention that pools the unclicks by how each relates to a summary."""

    def __init__(self, size: int, units: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(4 * size, units)
        self.output = nn.Linear(units, 1, bias=False)  # a softmax would cancel a bias
        with torch.no_grad():  # one unit begins by favouring the unclicks that are like the summary
            self.hidden.weight[0] = torch.arange(4 * size) >= 3 * size
            self.output.weight[0, 0] = math.sqrt(size)


def pool_unclicks(
    modules: Sequence[ExternalAttention], summaries: Tensor, unclicks: Tensor, mask: Tensor
) -> Tensor:
    """Each module's pool for its summary. An empty sequence gives zeros.

    `summaries` and the result are [groups, width, modules, size], `unclicks` is
    [groups, length, size], and `mask` [groups, length].
    """
    groups, length, size = unclicks.shape
    # Given the summary a, the first layer on a ‖ b ‖ a−b ‖ a⊙b is a matrix and a bias for b.
    hidden = torch.stack([module.hidden.weight for module in modules])
    on_a, on_b, on_difference, on_product = hidden.chunk(4, 2)
    matrices = torch.addcmul(on_b - on_difference, summaries[:, :, :, None], on_product)
    biases = nn.functional.linear(
        summaries.flatten(2),
        torch.block_diag(*(on_a + on_difference).unbind()),
        torch.cat([module.hidden.bias for module in modules]),
    )
    units = torch.baddbmm(biases.view(groups, 1, -1), unclicks, matrices.view(groups, -1, size).mT)
    outputs = torch.block_diag(*(module.output.weight for module in modules)) / math.sqrt(size)
    scores = units.relu_().view(-1, outputs.shape[1]) @ outputs.T
    present = mask[:, None]
    weights = scores.view(groups, length, -1).mT.where(present, MASKED).softmax(2) * present
    return (weights @ unclicks).view_as(summaries)
