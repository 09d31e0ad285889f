"""What a ranker is built from, and the tensors that it is given."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from freshrank.config.models import DfnOptions
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.models.features import dense, item_attributes
from freshrank.models.features.fields import FIELDS, SEQUENCES
from freshrank.models.nn.tensors import rows_of


@dataclass(frozen=True)
class Spec:
    """The sizes of a ranker's inputs and outputs, and the settings that it may want."""

    names: tuple[str, ...]  # of the heads: click, dislike, then the declared kinds by name
    embedding_size: int
    history: int  # the length of each sequence
    layers: tuple[int, ...]  # the setting `deep.layers`
    dislike_weight: float
    dfn: DfnOptions
    pooled: bool = False  # whether each sequence comes only as its mean, which is a field
    read: tuple[bool, ...] = (True,) * SEQUENCES  # a sequence that is not read comes empty

    @property
    def heads(self) -> int:
        return len(self.names)

    @property
    def fields(self) -> int:
        return FIELDS + SEQUENCES

    @property
    def dense_width(self) -> int:
        return dense.WIDTH + (0 if self.pooled else item_attributes.OVERLAPS)


class Histories(NamedTuple):
    """The click, dislike and unclick sequences, held once for each group of rows that share them.

    The rows of a slate or of a list's candidates form groups, so that work on their history need
    be done only once. An item is named by its row of `items`; padding names any row.
    """

    items: Tensor  # [distinct items, embedding_size]
    lengths: Array | None  # [3, groups] on a CPU, where shapes may depend on them
    target: Tensor  # [rows] each row's own item
    seat: Tensor  # [rows] where each row stands in `members`, flattened
    members: Tensor  # [groups, width] rows. A group that is not full repeats one.
    item: Tensor  # [3, groups, history], the newest first
    age: Tensor  # [3, groups, history] log(1 + seconds) / 5 - 1
    mask: Tensor  # [3, groups, history] false on padding

    def group(self, by_row: Tensor) -> Tensor:
        """[rows, ...] as [groups, width, ...]."""
        return by_row[:, None] if self.members.shape[1] == 1 else rows_of(by_row, self.members)

    def ungroup(self, by_member: Tensor) -> Tensor:
        """[groups, width, ...] as [rows, ...]."""
        seats = by_member.flatten(0, 1)
        return seats if self.members.shape[1] == 1 else rows_of(seats, self.seat)

    def for_each_row(self, by_group: Tensor) -> Tensor:
        """[3, groups, ...] as [rows, 3, ...]."""
        return rows_of(by_group.transpose(0, 1), self.seat // self.members.shape[1])


class Inputs(NamedTuple):
    """A minibatch as tensors. Each row is one item shown, or about to be shown, to one user.

    The properties are worked out each time that they are read, so an unread one costs nothing.
    """

    dense: Tensor  # [rows, dense_width] counts, rates and times, centred and decorrelated
    # [rows, fields, embedding_size] user, item, its attributes, context, profile, each sequence
    fields: Tensor
    shared: Histories | None

    @property
    def histories(self) -> Histories:
        if self.shared is None:
            raise FreshrankError(
                "this ranker's `adjust` asks for pooled sequences, so it gets only their means, "
                "as the last three of inputs.fields"
            )
        return self.shared

    @property
    def target(self) -> Tensor:
        """[rows, embedding_size]: the row's own item, embedded as those of the sequences are."""
        return rows_of(self.histories.items, self.histories.target)

    @property
    def sequences(self) -> Tensor:
        """[rows, 3, history, embedding_size]: the items that the user clicked, disliked, and saw
        without a click. The newest is first, and padding is zeros."""
        histories = self.histories
        items = rows_of(histories.items, histories.for_each_row(histories.item))
        return items * self.masks[..., None]

    @property
    def masks(self) -> Tensor:
        """[rows, 3, history]: true where `sequences` has an item. A sequence may be empty."""
        return self.histories.for_each_row(self.histories.mask)

    @property
    def ages(self) -> Tensor:
        """[rows, 3, history]: how long ago each was, from -1 (just now, or padding) to about 2."""
        return self.histories.for_each_row(self.histories.age)


SAMPLE_ROWS = 6


def sample_inputs(spec: Spec, rows: int = SAMPLE_ROWS) -> Inputs:
    """The first few of some made-up rows, to try a ranker on. The first has empty sequences."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32)

    dense_inputs = normal(SAMPLE_ROWS, spec.dense_width)[:rows]
    fields = normal(SAMPLE_ROWS, spec.fields, spec.embedding_size)[:rows]
    if spec.pooled:
        return Inputs(dense_inputs, fields, None)
    shape, row = (SEQUENCES, SAMPLE_ROWS, spec.history), torch.arange(rows)
    histories = Histories(
        items=normal(SAMPLE_ROWS, spec.embedding_size),
        lengths=None,
        target=row,
        seat=row,
        members=row[:, None],
        item=torch.randint(SAMPLE_ROWS, shape, generator=random, dtype=torch.int32)[:, :rows],
        age=normal(*shape)[:, :rows],
        mask=(torch.arange(spec.history) < row[:, None]).repeat(SEQUENCES, 1, 1),
    )
    return Inputs(dense_inputs, fields, histories)
