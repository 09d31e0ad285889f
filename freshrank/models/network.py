"""What `Joint` needs of a torch network."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from freshrank.columns import Array
from freshrank.models.base import HEADS, Batch
from freshrank.models.optimisers import Embeddings
from freshrank.models.options import DeepOptions
from freshrank.models.tables import Table, prefixed
from freshrank.models.whitening import Whitening


class Network(nn.Module, ABC):
    """The deep part of a joint model."""

    outputs = HEADS  # one more if it has a head for `score`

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
    def inputs(self, batch: Batch, dense: Array) -> Any:
        """The batch of columns that `forward` takes. `dense` is one of them, under that name."""

    @abstractmethod
    def forward(self, inputs: Any) -> Tensor:
        """One logit for each row and output."""

    def attention(self, batch: Batch) -> Array | None:
        """How each row's item shares its attention within each sequence, if there is any."""
        return None

    def step(self, inputs: Any, count: int) -> None:
        """Update what Adam does not own, after a backward pass through the first `count` rows."""
        self.embeddings.step()
        self.whitening.step(count)

    def tables(self) -> dict[str, Table]:
        embeddings, whitening = self.embeddings.tables(), self.whitening.tables()
        return prefixed("embeddings", embeddings) | prefixed("whitening", whitening)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)
