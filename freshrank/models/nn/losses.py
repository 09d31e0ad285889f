"""The gradients of a network's losses with respect to its logits."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.models.base import odds_of
from freshrank.schema.features import CLICKS, DISLIKES, HEADS

# Below it, the linear parts alone learn a head: Adam would magnify the faint gradients, which all
# point down.
_LEAST_ON_TIME = 0.25


@kernel
def gradients(logits: Array, labels: Array, on_time: Array, dislike_weight: float) -> Array:
    """Log-loss for the click and dislike heads, and DFN's three-term loss for a third.

    `on_time` is, for each head, the share of feedback that arrives within its window.
    """
    result = np.empty(logits.shape, np.float32)
    for row in range(len(logits)):
        p_click, clicked = _head(logits[row, CLICKS], labels[row, CLICKS], on_time[CLICKS])
        p_dislike, disliked = _head(logits[row, DISLIKES], labels[row, DISLIKES], on_time[DISLIKES])
        result[row, CLICKS], result[row, DISLIKES] = p_click - clicked, p_dislike - disliked
        if logits.shape[1] > HEADS:
            liked = p_click * (1 - p_dislike) * odds_of(logits[row, HEADS])  # as in `Scores`
            score = liked / (liked + (1 - p_click) * (1 - p_dislike) + dislike_weight * p_dislike)
            weight = 1 + (dislike_weight - 1) * disliked
            # Scaled so that no row weighs more than in the other heads, whose layers it shares.
            result[row, HEADS] = (weight * score - clicked * (1 - disliked)) / dislike_weight
    return result


@routine
def _head(logit: float, label: float, on_time: float) -> tuple[float, float]:
    """The prediction, and the label to train it on.

    The network gets no corrections, which bring the last few late labels. It reads a false label
    as the chance that the feedback is still to come, which is nil if nothing is ever late.
    """
    odds = odds_of(logit)
    p = odds / (1 + odds)
    if on_time < _LEAST_ON_TIME:
        return p, p
    return p, max(label, p * (1 - on_time) / (1 - p * on_time))
