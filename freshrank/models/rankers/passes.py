"""Divides histories among passes of attention, so that little of the work is spent on padding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS

ALL = slice(None)
DISLIKED, SEEN = slice(DISLIKES, DISLIKES + 1), slice(CLICKS, None, UNCLICKS - CLICKS)

_PASS_COST = 1500  # to launch a pass takes about as long as one row's attention to so many items
_HISTORY_COST = 3  # rows, whose work on an item is as much as that of the history itself


class Pass(NamedTuple):
    """Some of the three sequences of some groups, cut to one length."""

    kinds: slice
    groups: Tensor | None  # None for all
    length: int


def plan_passes(lengths: Array, width: int = 1) -> list[Pass]:
    """`lengths` is [3, groups]. Each sequence that is not empty is in one pass, the dislikes first.

    Most users have no dislikes, and most histories are far shorter than the longest. Padding costs
    more in groups of many rows, such as a list's candidates.
    """
    longest = max(int(lengths.max()), 1)
    cost = _PASS_COST * (_HISTORY_COST + 1) / (_HISTORY_COST + width)
    if lengths.size * longest - lengths.sum() < 2 * cost:
        return [Pass(ALL, None, longest)]
    return [one for kinds in (DISLIKED, SEEN) for one in _by_length(kinds, lengths[kinds], cost)]


def _by_length(kinds: slice, lengths: Array, cost: float) -> list[Pass]:
    """Longest first, cut wherever a shorter pass saves more than it costs."""
    needed = lengths.max(0)
    groups = np.argsort(-needed, kind="stable")[: np.count_nonzero(needed)]
    passes, spans, needed = [], [(0, len(groups))] * bool(len(groups)), needed[groups]
    while spans:
        start, stop = spans.pop()
        saved = len(lengths) * (needed[start] - needed[start:stop]) * np.arange(stop - start, 0, -1)
        if saved.max() > cost:
            cut = start + int(saved.argmax())
            spans += [(start, cut), (cut, stop)]
        else:
            passes.append(Pass(kinds, torch.from_numpy(groups[start:stop]), int(needed[start])))
    return passes
