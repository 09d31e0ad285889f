"""The Deep Feedback Network (Xie et al., IJCAI 2020). `docs/ranking.md` lists our departures."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.config.models import DeepOptions, DfnOptions
from freshrank.kernels.columns import Array, Ragged, length
from freshrank.kernels.tables import Table
from freshrank.models.features import item_attributes
from freshrank.models.features.behaviours import number_items, with_item_bags
from freshrank.models.features.dense import WIDTH as DENSE_WIDTH
from freshrank.models.features.fields import FIELDS, field_bags
from freshrank.models.nn.tensors import rows_of
from freshrank.models.rankers.attention import ExternalAttention, SelfAttention
from freshrank.models.rankers.network import Inputs, Minibatch, Network
from freshrank.schema.features import CLICKS, DISLIKES, HEADS, UNCLICKS, Batch

SUMMARIES = 5  # f_c, f_d, f_u, f_uc and f_ud
SIGNATURES = 4093
# These start each part's inputs at about the size of the dense ones, which sets their speed.
MATCH_GAIN, FM_GAIN, FEATURE_GAIN = 12.0, 0.1, 0.5


class Dfn(Network):
    """Attention over the click, dislike and unclick sequences, then wide, FM and deep parts."""

    outputs = HEADS + 1
    bags_per_row = FIELDS

    def __init__(
        self, deep: DeepOptions, options: DfnOptions, history: int, device: torch.device
    ) -> None:
        size, dense_width = options.size, DENSE_WIDTH + item_attributes.OVERLAPS
        # An embedding's last number is its weight in the wide component.
        super().__init__(deep, dense_width, size + 1, device)
        self.options = options
        self._read = np.array([options.clicks, options.dislikes, options.unclicks])
        self._traits = item_attributes.ItemAttributeCache(deep.embedding_rows)
        # Not a parameter, and the same in every process: RandomState's stream is frozen.
        signs = np.random.RandomState(0).choice([-0.5, 0.5], (SIGNATURES, size))
        self.signatures = torch.tensor(signs, dtype=torch.float32, device=device)

        self.behaviour = nn.Linear(size, size, bias=False)
        nn.init.eye_(self.behaviour.weight)
        self.positions = nn.Parameter(torch.zeros(3, history, size))
        self.ageing = nn.Parameter(torch.zeros(3, size))
        self.internal = nn.ModuleList(SelfAttention(size, options.heads, history) for _ in range(3))
        self.external = nn.ModuleList(
            ExternalAttention(size, options.attention_units) for _ in (CLICKS, DISLIKES)
        )
        inputs = dense_width + (FIELDS + SUMMARIES) * size + SUMMARIES
        self.add_layers([inputs, *deep.layers], direct=FIELDS + size + SUMMARIES)

    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        views, table_rows = batch.views, self.embeddings.rows
        items, sequences = number_items(views.history, views.ages_s, rows, self._read)
        target, owner, item, _, lengths = sequences
        recalled = self._traits.recall(items)
        own = item_attributes.traits_of(batch.attributes, rows, table_rows)
        overlaps = item_attributes.overlaps(own, owner, item, lengths, recalled)

        fields = field_bags(batch, rows, table_rows)
        items, made_of = np.concatenate([items, batch.item[rows]]), np.concatenate([recalled, own])
        return Minibatch(
            np.concatenate([dense.take(rows, axis=0), overlaps], axis=1),
            Ragged(*with_item_bags(fields, items, made_of, table_rows)),
            sequences._replace(target=target + length(fields), item=item + length(fields)),
        )

    def forward(self, inputs: Inputs, means: Tensor) -> Tensor:
        rows = len(inputs.dense)
        embedded = means[: rows * FIELDS].view(rows, FIELDS, -1)
        target, behaviours, present = self._sequences(inputs, means)
        summaries = self._summaries(target, behaviours, present)
        features = torch.cat([embedded[:, :, :-1], summaries], 1)
        matches = (summaries * target[:, None]).mean(2) * MATCH_GAIN
        wide, fm = embedded[:, :, -1], FM_GAIN * pairs(features)
        learned = [FEATURE_GAIN * features.flatten(1), matches]
        return self.logits(inputs.dense, learned, [wide, fm, matches])

    def attention(self, batch: Batch) -> Array:
        rows = np.arange(length(batch))
        inputs = self.tensors(self.gather(batch, np.zeros((len(rows), 0), np.float32), rows))
        means = inputs.bags.means(self.embeddings.vectors.values)
        target, behaviours, present = self._sequences(inputs, means)
        weights = [
            cast(SelfAttention, attention).of_target(target, behaviours[kind], present[kind])
            for kind, attention in enumerate(self.internal)
        ]
        return torch.stack(weights, 1).cpu().numpy()

    def remember(self, batch: Batch, rows: Array) -> None:
        own = item_attributes.traits_of(batch.attributes, rows, self.embeddings.rows)
        self._traits.remember(batch.item[rows], own)

    def tables(self) -> dict[str, Table]:
        return {**super().tables(), "traits": self._traits.table}

    def _sequences(self, inputs: Inputs, means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's target; its behaviours, [sequence, rows, length, size]; which are present.

        An item is the sum of its id and its attributes, over the root of their number. Embeddings
        start at zero, so each adds a fixed random signature: items that share an attribute are
        alike before anything has been learned about it.
        """
        assert inputs.sequences is not None
        bags, (target, owner, item, age, lengths) = inputs.bags, inputs.sequences
        sums = (means[:, :-1] + bags.means(self.signatures)) * bags.sizes.sqrt()[:, None]
        # Widened again, as an item's slope is summed over all the places where it stands.
        vectors = self.behaviour(sums).to(sums.dtype)
        aged = age[:, owner, :, None] * self.ageing[:, None, None]
        present = torch.arange(item.shape[2], device=item.device) < lengths[:, owner, None]
        # Padding reads all over the table, or its slopes of 0 would queue up for one address.
        anywhere = torch.arange(present.numel(), device=item.device).view_as(present) % len(vectors)
        behaviours = rows_of(vectors, item[:, owner].where(present, anywhere))
        return rows_of(vectors, target), behaviours + self.positions[:, None] + aged, present

    def _summaries(self, target: Tensor, behaviours: Tensor, present: Tensor) -> Tensor:
        sequences = list(zip(behaviours.unbind(), present.unbind(), strict=True))
        summaries = [
            attention(target, *sequences[kind]) for kind, attention in enumerate(self.internal)
        ]
        for kind, attention in enumerate(self.external):
            if self.options.external_attention:
                summaries.append(attention(summaries[kind], *sequences[UNCLICKS]))
            else:
                summaries.append(torch.zeros_like(target))
        return torch.stack([summary.to(target.dtype) for summary in summaries], 1)


def pairs(features: Tensor) -> Tensor:
    """The FM component: the sum over all pairs of features of their element-wise product."""
    return (features.sum(1).square() - features.square().sum(1)) / 2
