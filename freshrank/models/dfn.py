"""The Deep Feedback Network (Xie et al., IJCAI 2020). `docs/ranking.md` lists our departures."""

from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, Ragged
from freshrank.models import traits
from freshrank.models.attention import ExternalAttention, SelfAttention
from freshrank.models.base import CLICKS, DISLIKES, HEADS, UNCLICKS, Batch
from freshrank.models.dense import WIDTH as DENSE_WIDTH
from freshrank.models.fields import FIELDS, Bags
from freshrank.models.network import Network
from freshrank.models.options import DeepOptions, DfnOptions
from freshrank.models.tables import Table

_SUMMARIES = 5  # f_c, f_d, f_u, f_uc and f_ud
_SIGNATURES = 4093
# These start each part's inputs at about the size of the dense ones, which sets their speed.
_MATCH_GAIN, _FM_GAIN, _FEATURE_GAIN = 12.0, 0.1, 0.5


class _Inputs(NamedTuple):
    dense: Array
    fields: Bags
    item: Array
    traits: Array
    history: Array
    ages_s: Array


class Dfn(Network):
    """Attention over the click, dislike and unclick sequences, then wide, FM and deep parts."""

    outputs = HEADS + 1

    def __init__(
        self, deep: DeepOptions, options: DfnOptions, history: int, device: torch.device
    ) -> None:
        size, dense_width = options.size, DENSE_WIDTH + traits.OVERLAPS
        # An embedding's last number is its weight in the wide component.
        super().__init__(deep, dense_width, size + 1, device)
        self._external = options.external_attention
        self._read = np.array([options.clicks, options.dislikes, options.unclicks])[:, None]
        self._traits = traits.Traits(deep.embedding_rows)
        # Not a parameter, and the same in every process: RandomState's stream is frozen.
        signs = np.random.RandomState(0).choice([-0.5, 0.5], (_SIGNATURES, size))
        self._signatures = torch.tensor(signs, dtype=torch.float32, device=device)

        self.behaviour = nn.Linear(size, size, bias=False)
        nn.init.eye_(self.behaviour.weight)
        self.positions = nn.Parameter(torch.zeros(3, history, size))
        self.ageing = nn.Parameter(torch.zeros(3, size))
        self.internal = nn.ModuleList(SelfAttention(size, options.heads, history) for _ in range(3))
        self.external = nn.ModuleList(
            ExternalAttention(size, options.attention_units) for _ in (CLICKS, DISLIKES)
        )
        widths = [dense_width + (FIELDS + _SUMMARIES) * size + _SUMMARIES, *deep.layers]
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(FIELDS + size + _SUMMARIES + widths[-1], self.outputs, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the FTRL part alone
        self.to(device)

    def inputs(self, batch: Batch, dense: Array) -> _Inputs:
        attributes = batch.attributes._replace(values=self.embeddings.rows(batch.attributes.values))
        return _Inputs(
            dense,
            Bags.of(batch, self.embeddings),
            batch.item,
            traits.padded(attributes),
            batch.views.history * self._read,
            batch.views.ages_s,
        )

    def forward(self, inputs: _Inputs) -> Tensor:
        embedded = inputs.fields.means(self.embeddings)
        target, summaries, overlaps = self.feedback(inputs)
        dense = self.whitening(self.tensor(np.hstack([inputs.dense, overlaps])))
        features = torch.cat([embedded[:, :, :-1], summaries], 1)
        matches = (summaries * target[:, None]).mean(2) * _MATCH_GAIN
        deep = torch.cat([dense, _FEATURE_GAIN * features.flatten(1), matches], 1)
        for layer in self.hidden:
            deep = layer(deep).relu_()
        logits: Tensor = self.output(
            torch.cat([embedded[:, :, -1], _FM_GAIN * pairs(features), matches, deep], 1)
        )
        return logits

    def feedback(self, inputs: _Inputs) -> tuple[Tensor, Tensor, Array]:
        """Each row's target, the five summaries of its sequences, and their traits in common."""
        history, ages_s, owners = self._distinct_users(inputs)
        owner = self.tensor(owners) if len(history) < len(owners) else None
        items, numbers = np.unique(history, return_inverse=True)
        recalled = self._traits.recall(items)
        vectors = self._behaviours(
            np.concatenate([items, inputs.item]),
            np.concatenate([recalled, inputs.traits]),
        )
        target, filled = vectors[len(items) :], history != 0
        ages = np.log1p(ages_s * filled) / 5 - 1

        sequences, summaries = [], []
        for kind, attention in enumerate(self.internal):
            longest = max(np.count_nonzero(filled[:, kind].any(0)), 1)
            number, age, present = (
                self.tensor(column[:, kind, :longest]) for column in (numbers, ages, filled)
            )
            behaviours = vectors.index_select(0, number.ravel()).view(*number.shape, -1)
            behaviours = behaviours + self.positions[kind, :longest]
            sequences.append((behaviours + age[:, :, None] * self.ageing[kind], present.to(age)))
            summaries.append(attention(target, *sequences[kind], owner))
        for kind, attention in enumerate(self.external):
            if self._external:
                summaries.append(attention(summaries[kind], *sequences[UNCLICKS], owner))
            else:
                summaries.append(torch.zeros_like(target))
        return (
            target,
            torch.stack(summaries, 1),
            traits.overlaps(inputs.traits, owners, numbers, recalled),
        )

    def step(self, inputs: _Inputs, count: int) -> None:
        super().step(inputs, count)
        self._traits.remember(inputs.item[:count], inputs.traits[:count])

    def attention(self, batch: Batch) -> Array:
        """`feedback` never forms these weights on their own, so listen in on what it is given."""
        heard: list[Tensor] = []

        def listen(module: SelfAttention, arguments: tuple[Tensor, ...]) -> None:
            heard.append(module.of_target(*arguments))

        with ExitStack() as hooks:
            for module in self.internal:
                hooks.enter_context(module.register_forward_pre_hook(listen))
            self.feedback(self.inputs(batch, np.zeros(0)))
        weights = np.zeros(batch.views.history.shape, np.float32)
        for kind, own in enumerate(heard):
            weights[:, kind, : own.shape[1]] = own.cpu().numpy()
        return weights

    def tables(self) -> dict[str, Table]:
        return {**super().tables(), "traits": self._traits.table}

    def _distinct_users(self, inputs: _Inputs) -> tuple[Array, Array, Array]:
        """Keep one history for each run of rows that share it, if that saves much."""
        history, ages_s = inputs.history, inputs.ages_s
        begins = np.ones(len(history), np.bool_)
        begins[1:] = ((history[1:] != history[:-1]) | (ages_s[1:] != ages_s[:-1])).any((1, 2))
        if 2 * np.count_nonzero(begins) > len(begins):
            return history, ages_s, np.arange(len(history))
        return history[begins], ages_s[begins], begins.cumsum() - 1

    def _behaviours(self, items: Array, their_traits: Array) -> Tensor:
        """An item is the sum of its id and its attributes, over the root of their number.

        Embeddings start at zero, so each adds a fixed random signature: items that share an
        attribute are alike before anything has been learned about it.
        """
        rows = np.column_stack([self.embeddings.rows(items), their_traits])
        bags = Ragged.sized(np.count_nonzero(rows, axis=1), rows[rows != 0])
        signatures = nn.functional.embedding_bag(
            self.tensor(bags.values % _SIGNATURES),
            self._signatures,
            self.tensor(bags.starts[:-1]),
        )
        means = self.embeddings.means(bags)[:, :-1] + signatures
        projected: Tensor = self.behaviour(means * self.tensor(bags.sizes).sqrt()[:, None])
        return projected


def pairs(features: Tensor) -> Tensor:
    """The FM component: the sum over all pairs of features of their element-wise product."""
    return (features.sum(1).square() - features.square().sum(1)) / 2
