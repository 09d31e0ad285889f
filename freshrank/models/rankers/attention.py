"""The two attentions of the Deep Feedback Network.

Both work on groups of `width` rows that share a history, and run several modules at once, since
at these sizes an operation costs more to launch than to do. A mask is false on padding.
"""
# mypy: allow-untyped-calls

import math
from collections.abc import Sequence
from typing import NamedTuple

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


class SelfAttentions(NamedTuple):
    """One `SelfAttention` for each sequence, with their weights multiplied together.

    No queries, keys or values are made. A head's score is query·(QᵀK)·key, and as only the mean of
    the outputs is wanted, the attention weights are averaged first, and V is applied last.
    """

    keys: Tensor  # [sequences, size, heads * size] makes a key what a query is multiplied by
    both_ways: Tensor  # [sequences, size, 2 * heads * size] the same for a query, then for a key
    outputs: Tensor  # [sequences, heads * size, size]
    on_target: Tensor  # [sequences, 1, 1, heads, 1] added to its score as a key
    on_history: Tensor  # [sequences, 1, 1, heads, history]

    @staticmethod
    def of(modules: Sequence[SelfAttention]) -> "SelfAttentions":
        heads, size = len(modules[0].recency), modules[0].join.in_features
        projections = torch.stack([module.project.weight for module in modules])
        queries, keys, values = projections.view(len(modules), 3, heads, -1, size).unbind(1)
        joins = torch.stack([module.join.weight for module in modules])
        bilinear = queries.mT @ keys / math.sqrt(size)
        recency = torch.stack([module.recency for module in modules]).transpose(1, 2)[:, None]
        return SelfAttentions(
            bilinear.flatten(1, 2).mT / _LN_2,
            torch.cat([bilinear.mT, bilinear], 1).flatten(1, 2).mT,
            (values.mT @ joins.mT.unflatten(1, (heads, -1))).flatten(1, 2),
            *recency.tensor_split([1], 4),
        )

    def only(self, sequences: slice) -> "SelfAttentions":
        return (
            self if sequences == slice(None) else SelfAttentions(*(one[sequences] for one in self))
        )

    def attend(self, target: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        """The mean output over each target and its history, [sequences, groups, width, size].

        `target` is [groups, width, size], `history` [sequences, groups, length, size], and `mask`
        [sequences, groups, length].

        Attention within a history is worked out once. A target is one more key in each of its
        softmaxes, and takes the share σ(its score − the log of their sum). That is exact, and
        linear in the length.
        """
        count, groups, length, size = history.shape
        width, heads, cases = target.shape[1], self.on_target.shape[3], count * groups
        present = mask.view(count, groups, 1, 1, length).to(history.dtype)
        items, on_history = history.view(cases, length, size), self._on_history(present)
        columns = items.mT.contiguous()

        # [cases, keys, heads, queries], in bits: torch's exp is slow on padding, and exp2 is not.
        keys = torch.bmm(history.view(count, -1, size), self.keys).view(cases, -1, size)
        bias = on_history.mT.reshape(cases, -1, 1)
        scores = torch.baddbmm(bias, keys, columns, beta=1 / _LN_2).view(cases, length, heads, -1)
        top = scores.detach().amax(1)
        weights = (scores - top[:, None]).exp2_()
        sums = weights.sum(1).view(count, groups, 1, heads, length)
        log_sums = torch.add(sums.log(), top.view_as(sums), alpha=_LN_2)

        # [sequences, groups, width, heads, length]
        as_query, as_key, to_itself = self._target_scores(target, columns)
        taken = (as_key - (log_sums - self.on_target)).sigmoid_() * present
        own = torch.cat([to_itself + self.on_target, as_query + on_history], 4).softmax(4)
        of_target, of_history = own.split([1, length], 4)

        # Each head's queries weigh only that head's weights, so that one product serves all heads.
        by_head = torch.eye(heads, dtype=sums.dtype, device=sums.device)[:, :, None]
        left = (((present - taken) / sums).unsqueeze(3) * by_head).view(cases, width * heads, -1)
        shares = torch.bmm(weights.view(cases, length, -1), left.mT).mT
        pooled = torch.bmm(shares + of_history.reshape(shares.shape), items)
        of_target = of_target + taken.sum(4, keepdim=True)
        pooled = pooled.view(*own.shape[:4], size).addcmul(of_target, target[:, :, None])
        outputs = torch.bmm(pooled.view(count, groups * width, -1), self.outputs)
        return outputs.view(count, groups, width, size) / (present.sum(4) + 1)

    def alone(self, target: Tensor) -> Tensor:
        """What `attend` gives for empty histories, in which a target attends only to itself."""
        outputs = self.outputs.unflatten(1, (-1, target.shape[2])).sum(1)
        return torch.unflatten(target.flatten(0, 1) @ outputs, 1, target.shape[:2])

    def of_target(self, target: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        """The target's own weights over the history alone, averaged over the heads:
        [sequences, groups, width, length]."""
        present = mask[:, :, None, None].to(history.dtype)
        as_query, _, _ = self._target_scores(target, history.flatten(0, 1).mT)
        return ((as_query + self._on_history(present)).softmax(4) * present).mean(3)

    def _on_history(self, present: Tensor) -> Tensor:
        return torch.add(self.on_history[..., : present.shape[4]], 1 - present, alpha=MASKED)

    def _target_scores(self, target: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As the query for each item's key, as the key for each item's query, and with itself."""
        (groups, width, size), count = target.shape, len(self.keys)
        probes = torch.bmm(target.view(1, -1, size).expand(count, -1, -1), self.both_ways)
        scores = torch.bmm(probes.view(len(columns), -1, size), columns)
        as_query, as_key = scores.view(count, groups, width, 2, -1, columns.shape[2]).unbind(3)
        own = probes.view(count, groups, width, -1, size)[:, :, :, : as_key.shape[3]]
        return as_query, as_key, (own * target[:, :, None]).sum(4, keepdim=True)


class ExternalAttention(nn.Module):
    """The weights of an attention that pools the unclicks by how each relates to a summary."""

    def __init__(self, size: int, units: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(4 * size, units)
        self.output = nn.Linear(units, 1, bias=False)  # a softmax would cancel a bias
        with torch.no_grad():  # one unit begins by favouring the unclicks that are like the summary
            self.hidden.weight[0] = torch.arange(4 * size) >= 3 * size
            self.output.weight[0, 0] = math.sqrt(size)


class ExternalAttentions(NamedTuple):
    """One `ExternalAttention` for each summary, to be run together.

    Given the summary a, a first layer on a ‖ b ‖ a−b ‖ a⊙b is a matrix and a bias for each b.
    """

    on_summary: Tensor  # [modules * units, modules * size]
    bias: Tensor  # [modules * units]
    on_unclick: Tensor  # [modules, units, size]
    on_product: Tensor  # [modules, units, size]
    outputs: Tensor  # [modules, modules * units]

    @staticmethod
    def of(modules: Sequence[ExternalAttention]) -> "ExternalAttentions":
        hidden = torch.stack([module.hidden.weight for module in modules])
        on_a, on_b, on_difference, on_product = hidden.chunk(4, 2)
        outputs = torch.block_diag(*(module.output.weight for module in modules))
        return ExternalAttentions(
            torch.block_diag(*(on_a + on_difference).unbind()),
            torch.cat([module.hidden.bias for module in modules]),
            on_b - on_difference,
            on_product.contiguous(),
            outputs / math.sqrt(on_a.shape[2]),
        )

    def pool(self, summaries: Tensor, unclicks: Tensor, mask: Tensor) -> Tensor:
        """Each module's pool for its summary. An empty sequence gives zeros.

        `summaries` and the result are [groups, width, modules, size], `unclicks` is
        [groups, length, size], and `mask` [groups, length].
        """
        groups, length, size = unclicks.shape
        matrices = torch.addcmul(self.on_unclick, summaries.unsqueeze(3), self.on_product)
        flat = summaries.view(-1, self.on_summary.shape[1])
        biases = nn.functional.linear(flat, self.on_summary, self.bias).view(groups, 1, -1)
        units = torch.baddbmm(biases, unclicks, matrices.view(groups, -1, size).mT).relu_()
        scores = nn.functional.linear(units.view(-1, len(self.bias)), self.outputs)
        present = mask[:, None]
        weights = scores.view(groups, length, -1).mT.where(present, MASKED).softmax(2) * present
        return torch.bmm(weights, unclicks).view_as(summaries)
