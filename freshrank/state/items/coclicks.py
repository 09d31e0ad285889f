"""For each item, a short decayed list of the items that users clicked just before or after it."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels import heaps
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, prefetch, routine
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.kernels.packed import PackedTable
from freshrank.kernels.tables import CHANGED

NEIGHBOURS = 48
PAIRED_CLICKS = 4  # a click is paired with this many before it, the nearer the stronger
NEIGHBOUR = np.dtype([("key", "<i8"), ("weight", "<f4"), ("gap_s", "<f4")])

_DECAY = np.float32(0.998)  # of a whole list, each time that it gains a pair
_PER_CACHE_LINE = 64 // NEIGHBOUR.itemsize
_AHEAD = 2  # clicks whose lists are on their way from memory


class Neighbours(PackedTable):
    """A table with each slot's list, which is `lists[places[slot]]`."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots, np.zeros((0, NEIGHBOURS), NEIGHBOUR))
        self.lists = self.packed.values

    def gather(self, slots: Array, count: int) -> tuple[Array, Array]:
        """Sum the neighbours of each row's clicks. Return the strongest `count` keys, padded with
        0, and their strengths: shares of each click's list, where the nth newest counts 1/√n."""
        return _gather(self.lists, np.where(slots < 0, slots, self.places[slots]), count)


@kernel
def pair(
    table: Array,
    places: Array,
    dirty: Array,
    items: Array,
    slots: Array,
    earlier: Array,
    earlier_slots: Array,
    gaps_s: Array,
) -> None:
    paired = min(PAIRED_CLICKS, earlier.shape[1])
    for click, item in enumerate(items):
        if click + _AHEAD < len(items):
            prefetch_list(table, places[slots[click + _AHEAD]])
            for back in range(paired):
                prefetch_list(table, places[earlier_slots[click + _AHEAD, back]])
        for back in range(paired):
            other, other_slot = earlier[click, back], earlier_slots[click, back]
            if other != item and other_slot >= 0 and slots[click] >= 0:
                theirs, own = table[places[other_slot]], table[places[slots[click]]]
                _strengthen(theirs, item, 1 / (1 + back), gaps_s[click, back])
                _strengthen(own, other, 0.5 / (1 + back), gaps_s[click, back])
                dirty[other_slot] = dirty[slots[click]] = CHANGED


@kernel
def _gather(table: Array, places: Array, count: int) -> tuple[Array, Array]:
    summed = np.zeros((len(places), count))
    found, most = np.zeros((len(places), count), np.int64), places.shape[1] * NEIGHBOURS
    seen, sums = np.zeros(cells_for(most), np.int64), np.zeros(cells_for(most))
    cells, strengths, keys = np.empty(most, np.int64), np.empty(most), np.empty(most, np.int64)
    for row in range(len(places)):
        size = _sum_lists(table, places[row], seen, sums, cells)
        for i in range(size):
            heaps.push(strengths, keys, i, sums[cells[i]], seen[cells[i]])
            seen[cells[i]] = sums[cells[i]] = 0
        for i in range(min(count, size)):
            summed[row, i] = strengths[0]
            found[row, i] = heaps.pop(strengths, keys, size - i)
    return found, summed


@routine
def prefetch_list(table: Array, place: int) -> None:
    if place >= 0:
        for i in range(0, NEIGHBOURS, _PER_CACHE_LINE):
            prefetch(table[place], i)


@routine
def _sum_lists(table: Array, clicks: Array, seen: Array, sums: Array, cells: Array) -> int:
    """Add up each key in its cell of the set `seen`. Return how many `cells` were taken."""
    for place in clicks:
        prefetch_list(table, place)
    size = 0
    for age, place in enumerate(clicks):
        if place < 0:
            continue
        neighbours, total = table[place], 1.0
        for i in range(NEIGHBOURS):
            total += neighbours[i].weight
        scale = 1 / (np.sqrt(1 + age) * total)
        for i in range(NEIGHBOURS):
            if not neighbours[i].key:
                break
            cell = cell_of(seen, neighbours[i].key)
            if not seen[cell]:
                seen[cell], cells[size] = neighbours[i].key, cell
                size += 1
            sums[cell] += scale * neighbours[i].weight
    return size


@routine
def _strengthen(neighbours: Array, key: int, weight: float, gap_s: float) -> None:
    """A newcomer replaces the weakest neighbour. The mean gap decays with the weight."""
    found, weakest, least = -1, 0, np.float32(np.inf)
    for i in range(NEIGHBOURS):
        decayed = neighbours[i].weight = neighbours[i].weight * _DECAY
        found = i if neighbours[i].key == key else found
        weakest = i if decayed < least else weakest
        least = decayed if decayed < least else least
        if not neighbours[i].key:  # a list fills from its start
            break
    if found < 0:
        found = weakest
        neighbours[found].key, neighbours[found].weight, neighbours[found].gap_s = key, 0, 0
    neighbour = neighbours[found]
    neighbour.weight += weight
    neighbour.gap_s += (gap_s - neighbour.gap_s) * weight / neighbour.weight


class Links(NamedTuple):
    """For each of some items, a row of the items clicked near it."""

    slots: Array  # [items, NEIGHBOURS], like the others; padded with -1
    weight: Array
    gap_s: Array  # the mean time between the two clicks
