"""What `Joint` needs of a torch network, and of the engine that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.tables import Table, prefixed
from freshrank.models.features.behaviours import Sequences
from freshrank.models.nn.embeddings import Bags, Embeddings
from freshrank.models.nn.optimisers import Adam
from freshrank.models.nn.tensors import to_device
from freshrank.models.nn.whitening import Whitening, full_precision
from freshrank.schema.features import HEADS, Batch


class Minibatch(NamedTuple):
    """All that a network reads of some rows, gathered on the host."""

    dense: Array
    bags: Ragged  # of embedding rows: each row's fields, then any items of the sequences
    sequences: Sequences[Array] | None = None

    def columns(self) -> list[Array]:
        """In the order that `Network.inputs` takes."""
        return [self.dense, self.bags.sizes, self.bags.values, *(self.sequences or ())]


class Inputs(NamedTuple):
    """A minibatch as tensors. It may be padded with rows, bags and histories of no meaning."""

    dense: Tensor
    bags: Bags
    sequences: Sequences[Tensor] | None


class Network(nn.Module, ABC):
    """The deep part of a joint model."""

    outputs = HEADS  # one more if it has a head for `score`
    bags_per_row: int

    def __init__(
        self, options: DeepOptions, dense_width: int, embedding_size: int, device: torch.device
    ) -> None:
        super().__init__()
        self.device = device
        self.whitening = Whitening(dense_width, device)
        self.embeddings = Embeddings(
            options.embedding_rows, embedding_size, options.embedding_rate, device
        )

    @abstractmethod
    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        """`dense` has a row for each of the batch's."""

    @abstractmethod
    def forward(self, inputs: Inputs, means: Tensor) -> Tensor:
        """One logit for each row and output, given the mean embedding of each bag.

        No shape depends on a value, and nothing is read back to the host.
        """

    def add_layers(self, widths: list[int], direct: int) -> None:
        """The last parameters: ReLU layers, and an output that also reads `direct` other inputs."""
        self.widths = widths
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.output = nn.Linear(direct + widths[-1], self.outputs, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)  # begin as the FTRL part alone
        self.to(self.device)

    def logits(self, dense: Tensor, learned: list[Tensor], direct: list[Tensor]) -> Tensor:
        deep = torch.cat([self.whitening(dense), *learned], 1)
        for layer in self.hidden:
            deep = layer(deep).relu()
        with full_precision(deep):  # the 8 bits of a bfloat16 would show in a probability
            logits: Tensor = self.output(torch.cat([*direct, deep.float()], 1))
        return logits

    def attention(self, batch: Batch) -> Array | None:
        """How each row's item shares its attention within each sequence, if there is any."""
        return None

    def remember(self, batch: Batch, rows: Array) -> None:
        """Keep what `gather` will need of rows that have been trained on."""

    def tables(self) -> dict[str, Table]:
        embeddings, whitening = self.embeddings.tables(), self.whitening.tables()
        return prefixed("embeddings", embeddings) | prefixed("whitening", whitening)

    def tensors(self, minibatch: Minibatch) -> Inputs:
        return self.inputs(*(to_device(column, self.device) for column in minibatch.columns()))

    def inputs(self, dense: Tensor, sizes: Tensor, rows: Tensor, *sequences: Tensor) -> Inputs:
        bags = Bags.of(sizes, rows, self.embeddings.rows)
        return Inputs(dense, bags, Sequences(*sequences) if sequences else None)


Step = Callable[[Array], None]


class Engine(Protocol):
    """Runs a network's passes and its optimisers on one kind of hardware."""

    network: Network
    adam: Adam
    rows_at_once: int  # the most in a minibatch that is only predicted

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        """The logits of all their rows, and a step that takes the slopes of the first one's.

        Take that step before the next `forward`, or not at all.
        """
