"""From the rows of a batch to a ranker's inputs: first arrays on the host, then tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.tables import Table, prefixed
from freshrank.models.features.behaviours import Sequences, item_bags, number_items
from freshrank.models.features.fields import field_bags
from freshrank.models.features.item_attributes import ItemAttributeCache, attribute_rows, overlaps
from freshrank.models.nn.embeddings import Bags, Embedded, Embeddings
from freshrank.models.nn.whitening import Whitening
from freshrank.models.rankers.inputs import Histories, Inputs, Spec
from freshrank.schema.features import Batch


class Minibatch(NamedTuple):
    """All that a ranker reads of some rows, gathered on the host."""

    dense: Array  # [rows, dense_width], not yet whitened
    bags: list[Ragged]  # of embedding rows: the fields, row after row, and then any items
    sequences: Sequences[Array] | None = None
    lengths: Array | None = None  # of the sequences, [3, groups]

    def columns(self) -> list[Array]:
        """In the order that `Reader.from_columns` takes."""
        bags = [column for own in self.bags for column in (own.sizes, own.values)]
        if not (own := self.sequences):
            return [self.dense, *bags]
        return [self.dense, *bags, own.target, _groups_of(own), own.item, own.age, own.mask]


class Reading(NamedTuple):
    """A ranker's inputs, and the embeddings that they are made of."""

    inputs: Inputs
    embedded: list[Embedded]


class Reader:
    """Makes a ranker's inputs, and owns the state behind them, such as the embeddings."""

    def __init__(self, spec: Spec, options: DeepOptions, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self._read = np.array(spec.read)
        self._attributes = None if spec.pooled else ItemAttributeCache(options.embedding_rows)
        self._noted: list[tuple[Array, Array]] = []
        self.whitening = Whitening(spec.dense_width, device)
        self.embeddings = Embeddings(
            options.embedding_rows, spec.embedding_size, options.embedding_rate, device
        )

    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        """`dense` has a row for each of the batch's."""
        views, table_rows, dense = batch.views, self.embeddings.rows, dense.take(rows, axis=0)
        fields = field_bags(batch, rows, table_rows, self._read)
        if not self._attributes:
            return Minibatch(dense, [fields])
        items, sequences, lengths = number_items(views.history, views.ages_s, rows, self._read)
        recalled = self._attributes.recall(items)
        own = attribute_rows(batch.attributes, rows, table_rows)
        group = _groups_of(sequences)
        dense = np.concatenate([dense, overlaps(own, group, sequences.item, lengths, recalled)], 1)

        items, made_of = np.concatenate([items, batch.item[rows]]), np.concatenate([recalled, own])
        bags = [fields, Ragged(*item_bags(items, made_of, table_rows))]
        return Minibatch(dense, bags, sequences, lengths)

    def read(self, minibatch: Minibatch) -> Reading:
        if self._device.type != "cpu":
            columns = map(torch.from_numpy, minibatch.columns())
            return self.from_columns([one.to(self._device, non_blocking=True) for one in columns])
        sequences = list(map(torch.from_numpy, minibatch.sequences or ()))
        dense = torch.from_numpy(minibatch.dense)
        return self._reading(dense, [*minibatch.bags], sequences, minibatch.lengths)

    def from_columns(self, columns: list[Tensor]) -> Reading:
        """By tensor operations alone. The columns may be padded with zeros along any axis.

        Each row gets its own copy of a history that it shares, so no shape depends on the groups.
        """
        dense, *rest = columns
        bags: list[Ragged | Bags] = []
        for _ in range(1 if self._spec.pooled else 2):
            sizes, rows, *rest = rest
            bags.append(Bags.of(sizes, rows, self.embeddings.rows))
        if not rest:
            return self._reading(dense, bags, [], None)
        (target, group, *by_group), row = rest, torch.arange(len(dense), device=dense.device)
        by_row = [one.index_select(1, group) for one in by_group]
        return self._reading(dense, bags, [target, row, row[:, None], *by_row], None)

    def learn(self, minibatch: Minibatch) -> None:
        """The host's part of a step."""
        for bags in minibatch.bags:
            self.embeddings.mark(bags)
        self.whitening.step(minibatch.dense)

    def note(self, batch: Batch, rows: Array) -> None:
        """Take what `gather` will need of rows that have their labels, for `remember`."""
        if self._attributes and len(rows):
            own = attribute_rows(batch.attributes, rows, self.embeddings.rows)
            self._noted.append((batch.item[rows], own))

    def remember(self) -> None:
        """Keep what was noted. This changes the ranker's inputs, so it goes with a step."""
        if self._attributes:
            for items, attributes in self._noted:
                self._attributes.remember(items, attributes)
            self._noted = []

    def tables(self) -> dict[str, Table]:
        return {
            **prefixed("embeddings", self.embeddings.tables()),
            **prefixed("whitening", self.whitening.tables()),
            **({"traits": self._attributes.table} if self._attributes else {}),
        }

    def _reading(
        self,
        dense: Tensor,
        bags: list[Ragged | Bags],
        sequences: list[Tensor],
        lengths: Array | None,
    ) -> Reading:
        embedded = [self.embeddings.read(own, as_items=at > 0) for at, own in enumerate(bags)]
        fields, *items = (one.vectors.requires_grad_(torch.is_grad_enabled()) for one in embedded)
        histories = Histories(items[0], lengths, *sequences) if items else None
        fields = fields.view(len(dense), self._spec.fields, -1)
        return Reading(Inputs(self.whitening(dense), fields, histories), embedded)


def _groups_of(sequences: Sequences[Array]) -> Array:
    """Each row's."""
    groups: Array = sequences.seat // sequences.members.shape[1]
    return groups
