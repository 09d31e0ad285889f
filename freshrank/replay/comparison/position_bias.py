"""Whom position bias favours in slates.

Clicks go to the top rows whatever stands there. So of two contenders, the one whose order is more
like the logged one gets better slate figures for that alone.
"""

import math
from collections.abc import Mapping

import numpy as np

from freshrank.embedded.slate_quality import slate_figures
from freshrank.kernels.columns import Array

_SLACK, _ERRORS = 0.02, 3  # by which one may follow the logged order more closely than another


def favoured(scores: Mapping[str, Array], slate: Array, place: Array) -> dict[str, list[str]]:
    """For each contender with all its scores, those who follow the logged order clearly less.

    The measure is how well its scores tell the upper half of each slate from the lower.
    """
    is_upper = place * np.bincount(slate)[slate] < np.bincount(slate, place)[slate]
    aucs = {
        name: slate_figures(is_upper, own, slate).auc
        for name, own in scores.items()
        if not np.isnan(own).any()
    }
    return {name: [x for x in aucs if _is_clear(own - aucs[x])] for name, own in aucs.items()}


def _is_clear(gaps: Array) -> bool:
    return len(gaps) > 1 and gaps.mean() - _ERRORS * gaps.std() / math.sqrt(len(gaps)) > _SLACK
