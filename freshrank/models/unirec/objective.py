"""The device's half of a training step: from a batch to its loss.

No shape depends on a value, and nothing is read back to the host.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from freshrank.config.unirec import UniRecOptions
from freshrank.models.unirec import enhancement
from freshrank.models.unirec.encoder import Encoder
from freshrank.models.unirec.noise import Noise
from freshrank.models.unirec.sampling import TrainingBatch

_SPARED = -1e4


class Objective(nn.Module):
    """All of UniRec's dense weights, and its loss: the next click and the two enhancements."""

    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        self.encoder = Encoder(options, history)
        self.alignment = enhancement.Alignment(options)

    def forward(
        self,
        batch: TrainingBatch[Tensor],
        vectors: Tensor,
        shifts: Callable[[Tensor], Tensor],
        noise: Noise,
    ) -> Tensor:
        """`vectors` has a row for each of the batch's items. `shifts` is as in `Leanings`."""
        clicked, passed, right, wrong, own, near = _gather(
            vectors,
            *(batch.clicked, batch.passed, batch.targets, batch.negatives),
            *(batch.centres, batch.neighbours),
        )
        encoded = self.encoder(clicked, batch.timeline, noise)
        queries, full, thinned = _gather(encoded, batch.asking, batch.full, batch.thinned)
        if passed.numel():
            queries = queries + shifts(passed)
        offsets = batch.repeats.log().where(~batch.spared, _SPARED)
        enhanced = enhancement.with_neighbours(own, near, batch.neighbours > 0)
        return (
            next_click_losses(queries, right, wrong, offsets) @ (batch.targets > 0).float()
            + self.alignment.sequence_losses(full, thinned) @ batch.sequence_weights
            + self.alignment.item_losses(own, enhanced, batch.frequent) @ batch.item_weights
        )


def next_click_losses(
    queries: Tensor, targets: Tensor, negatives: Tensor, offsets: Tensor
) -> Tensor:
    """Each click's sampled softmax, averaged over the views that lead `queries`."""
    wrong = queries @ negatives.T + offsets
    right = (queries * targets).sum(2, keepdim=True)
    return -torch.cat([right, wrong], 2).log_softmax(2)[:, :, 0].mean(0)


def _gather(table: Tensor, *parts: Tensor) -> list[Tensor]:
    """All at once, since each gather's gradient is as large as the table."""
    rows = table.index_select(0, torch.cat([part.flatten() for part in parts]))
    pieces = zip(parts, torch.split(rows, [part.numel() for part in parts]), strict=True)
    return [piece.view(*part.shape, table.shape[1]) for part, piece in pieces]
