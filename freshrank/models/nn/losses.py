"""The gradients of a network's losses with respect to its logits."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.models.base import odds_of
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

# Below it, the linear parts alone learn a head: Adam would magnify the faint gradients, which all
# point down.
_LEAST_ON_TIME = 0.25


@kernel
def gradients(logits: Array, labels: Array, on_time: Array, dislike_weight: float) -> Array:
    """Log-loss for each head, and DFN's three-term loss for a logit after theirs.

    `on_time` is, for each head, the share of feedback that arrives within its window.
    """
    heads, result = labels.shape[1], np.empty(logits.shape, np.float32)
    p, target = np.empty(heads), np.empty(heads)
    for row in range(len(logits)):
        for head in range(heads):
            odds = odds_of(logits[row, head])
            p[head] = odds / (1 + odds)
            target[head] = _target(p[head], labels[row, head], on_time[head])
            result[row, head] = p[head] - target[head]
        if logits.shape[1] > heads:
            p_click, p_dislike = p[CLICK_HEAD], p[DISLIKE_HEAD]
            clicked, disliked = target[CLICK_HEAD], target[DISLIKE_HEAD]
            liked = p_click * (1 - p_dislike) * odds_of(logits[row, heads])  # as in `Scores`
            score = liked / (liked + (1 - p_click) * (1 - p_dislike) + dislike_weight * p_dislike)
            weight = 1 + (dislike_weight - 1) * disliked
            # Scaled so that no row weighs more than in the other heads, whose layers it shares.
            result[row, heads] = (weight * score - clicked * (1 - disliked)) / dislike_weight
    return result


@routine
def _target(p: float, label: float, on_time: float) -> float:
    """What to train the prediction `p` on; itself if the label is unknown (NaN).

    The network gets no corrections. So what a label lacks counts as the chance that the feedback
    is still to come, and where more is taken back than comes late, a label counts for less.
    """
    if on_time < _LEAST_ON_TIME or np.isnan(label):
        return p
    if on_time > 1:
        return label / on_time
    return label + (1 - label) * p * (1 - on_time) / (1 - p * on_time)
