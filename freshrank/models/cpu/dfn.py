"""`Dfn.forward` in three stages: the items, the summaries of the sequences, and their mixing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.models.cpu import external, internal
from freshrank.models.cpu.blocks import Behaviours, Sequence, blocks_by_length
from freshrank.models.cpu.layers import Layers
from freshrank.models.features.behaviours import Sequences
from freshrank.models.features.fields import FIELDS
from freshrank.models.nn.embeddings import bag_means
from freshrank.models.rankers.dfn import (
    FEATURE_GAIN,
    FM_GAIN,
    MATCH_GAIN,
    SIGNATURES,
    SUMMARIES,
    Dfn,
)
from freshrank.models.rankers.network import Minibatch
from freshrank.schema.features import UNCLICKS

_FEATURES = FIELDS + SUMMARIES


def _gradient_of(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


class _Weights(NamedTuple):
    """Views of the network's weights, or of their gradients."""

    behaviour: Tensor
    positions: Array
    ageing: Array
    internal: list[internal.Weights]
    external: list[external.Weights]

    @staticmethod
    def of(network: Dfn, view: Callable[[Tensor], Tensor]) -> "_Weights":
        def arrays(module: torch.nn.Module) -> list[Array]:
            return [view(parameter).numpy() for parameter in module.parameters()]

        switched_on = list(network.external) if network.options.external_attention else []
        return _Weights(
            view(network.behaviour.weight),
            view(network.positions).numpy(),
            view(network.ageing).numpy(),
            [internal.Weights(*arrays(module)) for module in network.internal],
            [external.Weights(*arrays(module)) for module in switched_on],
        )

    def behaviours(self, items: Array) -> list[Behaviours]:
        return [Behaviours(items, *own) for own in zip(self.positions, self.ageing, strict=True)]


class DfnPass:
    def __init__(self, network: Dfn, layers: Layers) -> None:
        self._layers = layers
        self._signatures = network.signatures.numpy()
        self._weights = _Weights.of(network, Tensor.detach)
        self._gradients = _Weights.of(network, _gradient_of)

    def forward(self, minibatch: Minibatch, means: Array) -> tuple[Array, Callable[[Array], Array]]:
        dense, (starts, rows), sequences = minibatch
        assert sequences
        first = len(dense) * FIELDS  # of the items' bags
        fields = means[:first].reshape(len(dense), FIELDS, -1)
        sequences = sequences._replace(target=sequences.target - first, item=sequences.item - first)
        items, through_items = self._items(means[first:], starts[first:], rows)
        targets = items[sequences.target]
        summaries, through_summaries = self._summaries(targets, items, sequences)
        logits, through_layers = self._layers.forward(dense, *_mix(fields, summaries, targets))

        def backward(slopes: Array) -> Array:
            of_means, of_items = np.empty_like(means), np.zeros_like(items)
            of_fields = of_means[:first].reshape(fields.shape)
            of_learned, of_direct = through_layers(slopes)
            of_summaries, of_targets = _unmix(
                fields, summaries, targets, of_learned, of_direct, of_fields
            )
            through_summaries(of_summaries, of_targets, of_items)
            of_items[sequences.target] += of_targets
            through_items(of_items, of_means[first:])
            return of_means

        return logits, backward

    def _items(
        self, means: Array, starts: Array, rows: Array
    ) -> tuple[Array, Callable[[Array, Array], None]]:
        weight = self._weights.behaviour
        sums = torch.from_numpy(_signed_sums(means, self._signatures, starts, rows))

        def backward(slopes: Array, of_means: Array) -> None:
            torch.mm(torch.from_numpy(slopes).T, sums, out=self._gradients.behaviour)
            _through_sums(of_means, (torch.from_numpy(slopes) @ weight).numpy(), starts)

        return (sums @ weight.T).numpy(), backward

    def _summaries(
        self, targets: Array, items: Array, sequences: Sequences[Array]
    ) -> tuple[Array, Callable[[Array, Array, Array], None]]:
        owner, longest = sequences.owner, sequences.item.shape[2]
        each = [
            Sequence(blocks_by_length(owner, length, longest), owner, item, age, length)
            for item, age, length in zip(*sequences[2:], strict=True)
        ]
        weights, parts = self._weights, self._weights.behaviours(items)
        summaries = np.zeros((SUMMARIES, *targets.shape), np.float32)
        pooled, unclicks = summaries[len(each) :], (each[UNCLICKS], parts[UNCLICKS])
        for kind, own in enumerate(weights.internal):
            internal.forward(summaries[kind], targets, each[kind], parts[kind], own)
        for kind, outer in enumerate(weights.external):
            external.forward(pooled[kind], summaries[kind], *unclicks, outer)

        def backward(slopes: Array, of_targets: Array, of_items: Array) -> None:
            gradients, of_parts = self._gradients, self._gradients.behaviours(of_items)
            for kind, outer in enumerate(weights.external):
                given = summaries[kind], *unclicks, outer
                results = slopes[kind], of_parts[UNCLICKS], gradients.external[kind]
                external.backward(slopes[len(each) + kind], *given, *results)
            for kind, own in enumerate(weights.internal):
                internal.backward(
                    *(slopes[kind], targets, each[kind], parts[kind], own),
                    *(of_targets, of_parts[kind], gradients.internal[kind]),
                )

        return summaries, backward


@kernel
def _signed_sums(means: Array, signatures: Array, starts: Array, rows: Array) -> Array:
    wrapped = np.zeros(len(rows), np.int64)
    for at in range(starts[0], len(rows)):
        wrapped[at] = np.uint32(rows[at]) % np.uint32(SIGNATURES)
    sums = bag_means(signatures, starts, wrapped)
    for bag in range(len(sums)):
        root = np.sqrt(np.float32(starts[bag + 1] - starts[bag]))
        for d in range(sums.shape[1]):
            sums[bag, d] = (sums[bag, d] + means[bag, d]) * root
    return sums


@kernel
def _through_sums(of_means: Array, of_sums: Array, starts: Array) -> None:
    for bag in range(len(of_sums)):
        root = np.sqrt(np.float32(starts[bag + 1] - starts[bag]))
        for d in range(of_sums.shape[1]):
            of_means[bag, d] = of_sums[bag, d] * root
        of_means[bag, -1] = 0


@kernel
def _mix(fields: Array, summaries: Array, targets: Array) -> tuple[Array, Array]:
    """For the layers, features ‖ matches. For the output, wide ‖ FM ‖ matches."""
    rows, size = targets.shape
    learned = np.empty((rows, _FEATURES * size + SUMMARIES), np.float32)
    direct = np.zeros((rows, FIELDS + size + SUMMARIES), np.float32)
    for row in range(rows):
        for d in range(size):
            summed = pairs = 0.0
            for i in range(_FEATURES):
                feature = fields[row, i, d] if i < FIELDS else summaries[i - FIELDS, row, d]
                learned[row, i * size + d] = FEATURE_GAIN * feature
                pairs, summed = pairs + summed * feature, summed + feature
            direct[row, FIELDS + d] = FM_GAIN * pairs
        for i in range(FIELDS):
            direct[row, i] = fields[row, i, size]
        for i in range(SUMMARIES):
            match = 0.0
            for d in range(size):
                match += summaries[i, row, d] * targets[row, d]
            learned[row, i - SUMMARIES] = direct[row, i - SUMMARIES] = MATCH_GAIN * match / size
    return learned, direct


@kernel
def _unmix(
    fields: Array,
    summaries: Array,
    targets: Array,
    of_learned: Array,
    of_direct: Array,
    of_fields: Array,
) -> tuple[Array, Array]:
    """Fill in `of_fields`, and return the slopes of the summaries and of the targets."""
    rows, size = targets.shape
    of_summaries, of_targets = np.empty_like(summaries), np.zeros_like(targets)
    for row in range(rows):
        for d in range(size):
            summed, of_fm = 0.0, FM_GAIN * of_direct[row, FIELDS + d]
            for i in range(_FEATURES):
                summed += fields[row, i, d] if i < FIELDS else summaries[i - FIELDS, row, d]
            for i in range(_FEATURES):
                slope = FEATURE_GAIN * of_learned[row, i * size + d] + of_fm * summed
                if i < FIELDS:
                    of_fields[row, i, d] = slope - of_fm * fields[row, i, d]
                else:
                    of_summaries[i - FIELDS, row, d] = slope - of_fm * summaries[i - FIELDS, row, d]
        for i in range(FIELDS):
            of_fields[row, i, size] = of_direct[row, i]
        for i in range(SUMMARIES):
            of_match = of_learned[row, i - SUMMARIES] + of_direct[row, i - SUMMARIES]
            of_match *= np.float32(MATCH_GAIN / size)
            for d in range(size):
                of_summaries[i, row, d] += of_match * targets[row, d]
                of_targets[row, d] += of_match * summaries[i, row, d]
    return of_summaries, of_targets
