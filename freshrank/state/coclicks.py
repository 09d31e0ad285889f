"""For each item, a short decayed list of the items that users clicked just before or after it."""

import numpy as np

from freshrank.columns import Array
from freshrank.jit import kernel, routine
from freshrank.models.tables import CHANGED

NEIGHBOURS = 48
PAIRED_CLICKS = 4  # a click is paired with this many before it, the nearer the stronger
NEIGHBOUR = np.dtype([("key", "<i8"), ("weight", "<f4"), ("gap_s", "<f4")])

_DECAY = 0.998  # of a whole list, each time that it gains a pair
_RECENCY = 0.8  # how much less each older click of a user counts towards their candidates


@kernel
def pair(
    table: Array,
    marks: Array,
    items: Array,
    slots: Array,
    earlier: Array,
    earlier_slots: Array,
    gaps_s: Array,
) -> None:
    for click, item in enumerate(items):
        for back in range(min(PAIRED_CLICKS, earlier.shape[1])):
            other, other_slot = earlier[click, back], earlier_slots[click, back]
            if other != item and other_slot >= 0 and slots[click] >= 0:
                _strengthen(table[other_slot], item, 1 / (1 + back), gaps_s[click, back])
                _strengthen(table[slots[click]], other, 0.5 / (1 + back), gaps_s[click, back])
                marks[other_slot] = marks[slots[click]] = CHANGED


def gather(table: Array, slots: Array, count: int) -> Array:
    """Sum the neighbours of each row's clicks, and keep the strongest `count`, padded with 0."""
    found = np.zeros((len(slots), count), np.int64)
    for row, clicks in enumerate(slots):
        known = np.flatnonzero(clicks >= 0)
        lists = table[clicks[known]]
        weights = lists["weight"] / (1 + lists["weight"].sum(1, keepdims=True))
        weights *= _RECENCY ** known[:, None]
        keys, inverse = np.unique(lists["key"].ravel(), return_inverse=True)
        best = keys[np.argsort(-np.bincount(inverse, weights.ravel()), kind="stable")[:count]]
        found[row, : len(best)] = best
    return found


@routine
def _strengthen(neighbours: Array, key: int, weight: float, gap_s: float) -> None:
    """A newcomer takes the place of the weakest neighbour. The mean gap decays with the weight."""
    found, weakest = -1, 0
    for i in range(NEIGHBOURS):
        neighbours[i].weight *= _DECAY
        if neighbours[i].key == key:
            found = i
        if neighbours[i].weight < neighbours[weakest].weight:
            weakest = i
    if found < 0:
        found = weakest
        neighbours[found].key, neighbours[found].weight, neighbours[found].gap_s = key, 0, 0
    neighbour = neighbours[found]
    neighbour.weight += weight
    neighbour.gap_s += (gap_s - neighbour.gap_s) * weight / neighbour.weight
