"""The gradients of a network's losses with respect to its logits."""

import numpy as np

from freshrank.columns import Array
from freshrank.models.base import HEADS, Scores


def gradients(logits: Array, labels: Array, on_time: Array, dislike_weight: float) -> Array:
    """Log-loss for the click and dislike heads, and DFN's three-term loss for a third.

    `on_time` is, for each head, the share of feedback that arrives within its window.
    """
    p_click, p_dislike, score = Scores.from_logits(logits, dislike_weight)
    p = np.column_stack([p_click, p_dislike])
    # The network gets no corrections. It reads a false label as the chance that the feedback is
    # still to come, which is nil on a stream where nothing is ever late.
    labels = np.maximum(labels, p * (1 - on_time) / (1 - p * on_time))
    result = np.empty(logits.shape, np.float32)
    result[:, :HEADS] = p - labels
    if logits.shape[1] > HEADS:
        clicked, disliked = labels.T
        weight = 1 + (dislike_weight - 1) * disliked
        # Scaled so that no row weighs more here than in the other heads, whose layers it shares.
        result[:, HEADS] = (weight * score - clicked * (1 - disliked)) / dislike_weight
    return result
