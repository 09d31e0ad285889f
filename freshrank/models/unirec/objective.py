"""The device's half of a training step: from a lesson to its loss.

No shape depends on a value, and nothing is read back to the host.
"""

import torch
from torch import Tensor, nn

from freshrank.config.unirec import UniRecOptions
from freshrank.models.unirec import enhancement
from freshrank.models.unirec.encoder import Encoder
from freshrank.models.unirec.noise import Noise
from freshrank.models.unirec.sampling import TrainingBatch

_SPARED = -1e4


class Objective(nn.Module):
    def __init__(self, options: UniRecOptions, history: int) -> None:
        super().__init__()
        self.encoder = Encoder(options, history)
        self.alignment = enhancement.Alignment(options)

    def forward(self, lesson: TrainingBatch[Tensor], vectors: Tensor, noise: Noise) -> Tensor:
        """`vectors` has a row for each of the lesson's items."""
        encoded = self.encoder(vectors, lesson.places, noise)
        queries, full, thinned = _gather(encoded, lesson.asking, lesson.full, lesson.thinned)
        right, wrong, own, near = _gather(
            vectors, lesson.targets, lesson.negatives, lesson.centres, lesson.neighbours
        )
        offsets = lesson.repeats.log().where(~lesson.spared, _SPARED)
        enhanced = enhancement.with_neighbours(own, near, lesson.neighbours > 0)
        return (
            next_click_losses(queries, right, wrong, offsets) @ (lesson.targets > 0).float()
            + self.alignment.sequence_losses(full, thinned) @ lesson.sequence_weights
            + self.alignment.item_losses(own, enhanced, lesson.frequent) @ lesson.item_weights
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
