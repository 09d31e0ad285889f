"""The labels that a network is trained on, which allow for feedback that is late or undone."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.models.nn.tensors import Column

# Below it, the linear parts alone learn a head: Adam would magnify the faint gradients, which all
# point down.
_LEAST_ON_TIME = 0.25
_NEVER = 1e-30


class Outcomes(NamedTuple, Generic[Column]):
    """What came of a minibatch's rows, in float32."""

    linear: Column  # [rows, outputs] the linear models' logits, to add to the network's
    labels: Column  # [rows, heads] from 0 to 1
    log_late: Column  # [rows, heads] the log of the share of feedback that is yet to come
    weights: Column  # [rows, outputs] of the gradient; 0 where a head must learn nothing


def outcomes_of(
    linear: Array, labels: Array, on_time: Array, stands_for: Array | float = 1.0
) -> Outcomes[Array]:
    """`labels` is NaN where not known. `on_time` is, for each head, the share of feedback that
    arrives within its window. It is above 1 if more is undone than comes late. A row that was
    sampled `stands_for` several, [rows, 1].

    The network gets no corrections, so a label that may be undone counts for less.
    """
    is_known = (labels >= 0) & (on_time >= _LEAST_ON_TIME)
    kept = np.where(is_known, labels / np.maximum(on_time, 1), 0)
    log_late = is_known * np.log(np.maximum(1 - on_time, _NEVER))
    known = np.ones(linear.shape, np.float32)
    known[:, : labels.shape[1]] = is_known
    columns = linear, kept, log_late, known * stands_for
    return Outcomes(*(column.astype(np.float32) for column in columns))


def logits_and_labels(own: Tensor, outcomes: Outcomes[Tensor]) -> tuple[Tensor, Tensor]:
    """What a loss is given, from the network's `own` logits.

    What a label lacks counts as the chance that the feedback is still to come. So a label that is
    not known is the prediction itself, and its logit passes no gradient back. The weights scale
    each logit's gradient and not its value, so they hold for any ranker's own loss.
    """
    joint, labels = own + outcomes.linear, outcomes.labels
    fixed = joint.detach()
    to_come = (fixed[:, : labels.shape[1]] + outcomes.log_late).sigmoid()
    return fixed.lerp(joint, outcomes.weights), torch.addcmul(labels, 1 - labels, to_come)
