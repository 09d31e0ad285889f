"""The two attentions of the Deep Feedback Network.

Both work on groups of `width` rows that share a history, and run several modules at once, since
at these sizes an operation costs more to launch than to do. A mask is false on padding.

A CPU's loops run along the axis that is last in memory, and are slow if it is short. So a group's
rows lie last if they outnumber its history's items, as a list's candidates do.
"""
# mypy: allow-untyped-calls

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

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
    on_target: Tensor  # [sequences, 1, heads, 1, 1] added to its score as a key
    on_history: Tensor  # [sequences, 1, heads, history, 1]

    @staticmethod
    def of(modules: Sequence[SelfAttention]) -> "SelfAttentions":
        heads, size = len(modules[0].recency), modules[0].join.in_features
        projections = torch.stack([module.project.weight for module in modules])
        queries, keys, values = projections.view(len(modules), 3, heads, -1, size).unbind(1)
        joins = torch.stack([module.join.weight for module in modules])
        bilinear = queries.mT @ keys / math.sqrt(size)
        recency = torch.stack([module.recency for module in modules]).mT[:, None]
        return SelfAttentions(
            bilinear.flatten(1, 2).mT / _LN_2,
            torch.cat([bilinear.mT, bilinear], 1).flatten(1, 2).mT,
            (values.mT @ joins.mT.unflatten(1, (heads, -1))).flatten(1, 2),
            *recency.tensor_split([1], 3),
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
        width, heads, cases = target.shape[1], self.on_target.shape[2], count * groups
        present = mask.view(count, groups, 1, length, 1).to(history.dtype)
        items, on_history = history.view(cases, length, size), self._on_history(present)

        # [cases, keys, heads, queries]
        keys = torch.bmm(history.view(count, -1, size), self.keys).view(cases, -1, size)
        bias = on_history.transpose(2, 3).reshape(cases, -1, 1)
        scores = torch.baddbmm(bias, keys, items.mT.contiguous(), beta=1 / _LN_2)
        weights, *of_queries = _softmax_parts(scores.view(cases, length, heads, length), 1)
        sums, log_sums = (one.view_as(on_history) for one in of_queries)

        # [sequences, groups, heads, length, width]. The target is a key in its own softmax too.
        as_query, as_key, to_itself = self._target_scores(target, items)
        taken = (as_key - (log_sums - self.on_target)).sigmoid_() * present
        scores = torch.add(on_history / _LN_2, as_query, alpha=1 / _LN_2)
        own, own_sums, own_log_sums = _softmax_parts(scores, 3)
        kept = (to_itself + self.on_target - own_log_sums).sigmoid_()
        of_history, of_target = own * ((1 - kept) / own_sums), kept + taken.sum(3, keepdim=True)

        # Each head's queries weigh only that head's weights, so that one product serves all heads.
        by_head = torch.eye(heads, dtype=sums.dtype, device=sums.device)[:, None, :, None]
        left = (by_head * ((present - taken) / sums).unsqueeze(4)).reshape(cases, -1, heads * width)
        shares = _dots(weights.view(cases, length, -1), left.mT, width > length)
        shares = shares.view(count, groups, length, heads, width) + of_history.transpose(2, 3)
        pooled = torch.bmm(shares.reshape(cases, length, -1).mT, items)
        pooled = pooled.view(count, groups, heads, width, size)
        pooled = pooled.addcmul(of_target.mT, target[:, None]).transpose(2, 3)
        outputs = torch.bmm(pooled.reshape(count, groups * width, -1), self.outputs)
        return outputs.view(count, groups, width, size) / (present.sum(3) + 1)

    def alone(self, target: Tensor) -> Tensor:
        """What `attend` gives for empty histories, in which a target attends only to itself."""
        outputs = self.outputs.unflatten(1, (-1, target.shape[2])).sum(1)
        return torch.unflatten(target.flatten(0, 1) @ outputs, 1, target.shape[:2])

    def of_target(self, target: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        """The target's own weights over the history alone, averaged over the heads:
        [sequences, groups, width, length]."""
        present = mask[:, :, None, :, None].to(history.dtype)
        as_query, _, _ = self._target_scores(target, history.flatten(0, 1))
        return ((as_query + self._on_history(present)).softmax(3) * present).mean(2).mT

    def _on_history(self, present: Tensor) -> Tensor:
        return torch.add(self.on_history[..., : present.shape[3], :], 1 - present, alpha=MASKED)

    def _target_scores(self, target: Tensor, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As the query for each item's key, as the key for each item's query, and with itself."""
        (groups, width, size), (cases, length, _), count = target.shape, items.shape, len(self.keys)
        probes = torch.bmm(target.view(1, -1, size).expand(count, -1, -1), self.both_ways)
        probes = probes.view(count, groups, width, -1, size).transpose(2, 3).contiguous()
        scores = _dots(items, probes.view(cases, -1, size), width > length)
        as_query, as_key = scores.view(count, groups, length, -1, width).transpose(2, 3).chunk(2, 2)
        own = probes[:, :, : as_key.shape[2]] * target[:, None]
        return as_query, as_key, own.sum(4).unsqueeze(3)


def _dots(of_items: Tensor, of_rows: Tensor, rows_last: bool) -> Tensor:
    """All their dot products, [cases, items, rows], with the rows or the items last in memory."""
    return of_items.bmm(of_rows.mT) if rows_last else of_rows.bmm(of_items.mT).mT


def _softmax_parts(scores: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, the sums that they must be divided by, and the log of the sum of the exponentials.

    The scores are in bits: torch's exp is slow on padding, and exp2 is not.
    """
    top = scores.detach().amax(axis, keepdim=True)
    weights = (scores - top).exp2_()
    sums = weights.sum(axis, keepdim=True)
    return weights, sums, torch.add(sums.log(), top, alpha=_LN_2)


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

    Given one of a and b, a first layer on a ‖ b ‖ a−b ‖ a⊙b is a matrix and a bias for the other.
    """

    on_summary: Tensor  # [modules, units, size]
    on_unclick: Tensor
    on_product: Tensor
    bias: Tensor  # [modules * units]
    outputs: Tensor  # [modules, 1, units]

    @staticmethod
    def of(modules: Sequence[ExternalAttention]) -> "ExternalAttentions":
        hidden = torch.stack([module.hidden.weight for module in modules])
        on_a, on_b, on_difference, on_product = hidden.chunk(4, 2)
        return ExternalAttentions(
            on_a + on_difference,
            on_b - on_difference,
            on_product.contiguous(),
            torch.cat([module.hidden.bias for module in modules]),
            torch.stack([module.output.weight for module in modules]) / math.sqrt(on_a.shape[2]),
        )

    def pool(self, summaries: Tensor, unclicks: Tensor, mask: Tensor) -> Tensor:
        """Each module's pool for its summary. An empty sequence gives zeros.

        `summaries` and the result are [groups, width, modules, size], `unclicks` is
        [groups, length, size], and `mask` [groups, length].
        """
        weigh = self._by_unclick if summaries.shape[1] > unclicks.shape[1] else self._by_summary
        return torch.bmm(weigh(summaries, unclicks, mask[:, None]), unclicks).view_as(summaries)

    def _by_summary(self, summaries: Tensor, unclicks: Tensor, present: Tensor) -> Tensor:
        """[groups, width * modules, length], from a matrix for each summary."""
        groups, length, size = unclicks.shape
        matrices = torch.addcmul(self.on_unclick, summaries.unsqueeze(3), self.on_product)
        biases = linear(
            summaries.flatten(2), torch.block_diag(*self.on_summary.unbind()), self.bias
        )
        columns = matrices.view(groups, -1, size).mT
        units = torch.baddbmm(biases.view(groups, 1, -1), unclicks, columns).relu_()
        scores = linear(units.view(-1, len(self.bias)), torch.block_diag(*self.outputs.unbind()))
        return scores.view(groups, length, -1).mT.where(present, MASKED).softmax(2) * present

    def _by_unclick(self, summaries: Tensor, unclicks: Tensor, present: Tensor) -> Tensor:
        """The same from a matrix for each unclick, which is less work if those are fewer."""
        (groups, width, modules, size), length = summaries.shape, unclicks.shape[1]
        on_summary, on_product = self.on_summary[:, :, None], self.on_product[:, :, None]
        matrices = torch.addcmul(on_summary, on_product, unclicks[:, None, None])
        biases = linear(unclicks, self.on_unclick.flatten(0, 1), self.bias).mT
        units = torch.baddbmm(
            biases.reshape(groups * modules, -1, 1),
            matrices.reshape(groups * modules, -1, size),
            summaries.permute(0, 2, 3, 1).reshape(groups * modules, size, width),
        ).relu_()
        scores = self.outputs @ units.view(groups, modules, -1, length * width)
        shown = present[..., None]
        weights = (scores.view(groups, modules, length, width) + MASKED * ~shown).softmax(2) * shown
        return weights.permute(0, 2, 3, 1).reshape(groups, length, -1).mT
