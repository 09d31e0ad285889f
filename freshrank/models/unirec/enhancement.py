"""Sequence and item enhancement: what to align with what, and how much it weighs."""

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.unirec.encoder import MASKED
from freshrank.models.unirec.inputs import NO_SLOT, Sequences
from freshrank.state.items.coclicks import Links

_VARIANCE_BINS, _BINS_PER_DOUBLING = 256, 4
_VARIANCE_MEMORY = 20_000  # clicks


def curriculum_weight(progress: float, ease: Array, options: UniRecOptions) -> Array:
    """w_s and w_i: easy cases (`ease` 1) weigh most at first, and hard ones at the end."""
    if not options.curriculum:
        return np.ones(len(ease))
    weight: Array = np.maximum(np.sin(np.pi / 2 * (progress + ease)), options.weight_floor)
    return weight


def transfer_weight(progress: float, options: UniRecOptions) -> float:
    """η: nothing is transferred until the frequent items have taught G_φ something."""
    if not options.curriculum:
        return 1.0
    return float(np.sin(np.pi / 2 * max(progress - options.transfer_after, 0)))


class Variances:
    """A decayed histogram of the gap variances behind recent uniform clicks."""

    def __init__(self) -> None:
        self.table = ArrayTable((1, _VARIANCE_BINS), np.float64, served=False)

    def ease(self, variances: Array) -> Array:
        """Count these in, and return the share of variances above each."""
        counts = self.table.values[0]
        bins = _BINS_PER_DOUBLING * np.log2(1 + variances.clip(min=0))
        bins = np.minimum(bins, _VARIANCE_BINS - 1).astype(np.int64)
        counts *= np.exp(-len(bins) / _VARIANCE_MEMORY)
        counts += np.bincount(bins, minlength=_VARIANCE_BINS)
        self.table.dirty[:] = CHANGED
        ease: Array = 1 - (counts.cumsum() - counts / 2)[bins] / counts.sum()
        return ease


def thin(full: Sequences, frequent: Array, least: int, random: np.random.Generator) -> Sequences:
    """S′: the less frequent items in order, topped up to `least` with random frequent ones."""
    priority = np.where(frequent, random.random(frequent.shape), -1)
    priority[~full.present] = 2
    kept = full.present & (~frequent | (priority.argsort(1).argsort(1) < least))
    order = np.arange(len(kept))[:, None], np.argsort(~kept, axis=1, kind="stable")
    return Sequences(full.slots[order], full.times_s[order], kept[order], full.by_calendar)


def neighbour_scores(
    gap: Array, popularity: Array, similarity: Array, options: UniRecOptions
) -> Array:
    """s = 1/(1 + ln(1+T)) + φ(T,H) + φ(T,S), where φ(T,x) = (T+Θ)·exp(−(T+Θ)/(Γ·x))."""
    shifted = gap + options.theta
    scores: Array = 1 / (1 + np.log1p(gap))
    for x in (popularity, similarity):
        scores += shifted * np.exp(-shifted / (options.gamma * x.clip(min=1e-9)))
    return scores


def sample_neighbours(
    links: Links, frequencies: Array, options: UniRecOptions, random: np.random.Generator
) -> Array:
    """For each item, the slots of K of its best neighbours, padded with NO_SLOT."""
    linked = links.slots != NO_SLOT
    gaps = links.gap_s * linked
    # Gaps are seconds in one feed and months in another; as ratios, one Θ and Γ suit both.
    typical = gaps.sum(1, keepdims=True) / linked.sum(1, keepdims=True).clip(min=1)
    popularity, similarity = (
        x / x.max(1, keepdims=True).clip(min=1e-9)
        for x in (np.log1p(frequencies) * linked, links.weight * linked / np.sqrt(1 + frequencies))
    )
    scores = neighbour_scores(gaps / (1 + typical), popularity, similarity, options)
    rows = np.arange(len(linked))[:, None]
    best = links.slots[rows, np.argsort(-scores * linked, axis=1)[:, : options.neighbour_pool]]
    draws = random.random(best.shape) + (best == NO_SLOT)
    chosen: Array = best[rows, draws.argsort(1)[:, : options.neighbours]]
    return chosen


def with_neighbours(own: Tensor, neighbours: Tensor, linked: Tensor) -> Tensor:
    """m′ = m ‖ Σ_k softmax_k(m·m_k)·m_k. Only padding has no `linked` neighbour."""
    weights = (neighbours * own[:, None]).sum(2).masked_fill(~linked, MASKED).softmax(1)
    return torch.cat([own, (weights[:, :, None] * neighbours).sum(1)], 1)


class Alignment(nn.Module):
    """The maps G_θ and G_φ, with their losses: one for each row, a mean over its elements."""

    def __init__(self, options: UniRecOptions) -> None:
        super().__init__()
        identity = torch.eye(options.size)
        self._read = slice(0 if options.map_reads_item else options.size, None)
        self.sequence_map = nn.Parameter(identity)
        self.item_map = nn.Parameter(torch.cat([0 * identity, identity]))

    def sequence_losses(self, full: Tensor, thinned: Tensor) -> Tensor:
        """The full history teaches the thinned one, and is not dragged towards it."""
        return (full.detach() - thinned @ self.sequence_map).square().mean(1)

    def item_losses(self, own: Tensor, enhanced: Tensor, frequent: Tensor) -> Tensor:
        """Frequent items train G_φ; for the others it is frozen.

        A map that reads the item's own half of m′ learns to copy it, and then transfers nothing.
        """
        read, item_map = enhanced[:, self._read], self.item_map[self._read]
        mapped = torch.where(frequent[:, None], read @ item_map, read @ item_map.detach())
        return (own - mapped).square().mean(1)
