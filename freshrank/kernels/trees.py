"""Sums and maxima over all slots, at a cost that follows the slots that changed.

A node is always recomputed from its children, so a tree depends on its leaves alone and not on
the order in which they were set. No leaf is negative, and zero stands for nothing.
"""

import math

import numpy as np

from freshrank.kernels import heaps
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine

_FAN = 8  # the children of node n begin at node n * _FAN, and are as long as a cache line
_ROOT = 1
_SUM, _LEVEL_SUM, _MAX = range(3)


class _Tree:
    _rule: int

    def __init__(self, size: int) -> None:
        self._first_leaf = _FAN
        while self._first_leaf < size:
            self._first_leaf *= _FAN
        self._nodes: Array = np.zeros(self._first_leaf + size + _FAN)

    @property
    def root(self) -> float:
        return float(self._nodes[_ROOT])

    @property
    def leaves(self) -> Array:
        return self._nodes[self._first_leaf :]

    def set(self, slots: Array, values: Array) -> None:
        """Sorted slots are the quickest, as they share the work on their parents."""
        _set(self._nodes, self._rule, slots + self._first_leaf, values.astype(np.float64))


class SumTree(_Tree):
    """A tree whose root is the sum of its leaves, from which slots are drawn by weight."""

    _rule = _SUM

    def find(self, points: Array) -> Array:
        """With the leaves laid end to end from 0 to 1, the slot under each point."""
        return _find(self._nodes, self._rule, self._first_leaf, points)


class LevelSumTree(SumTree):
    """A `SumTree` whose leaves and root are logarithms to base 2."""

    _rule = _LEVEL_SUM


class MaxTree(_Tree):
    """A tree that finds the slots of its greatest leaves."""

    _rule = _MAX

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._top: Array = np.zeros(0, np.int64)
        self._top_is_good_for = 0

    def set(self, slots: Array, values: Array) -> None:
        before = self.leaves[slots]
        is_full = 0 < len(self._top) == self._top_is_good_for
        cut = self.leaves[self._top[-1]] if is_full else 0
        if (np.maximum(before, values)[before != values] >= cut).any():
            self._top_is_good_for = 0
        super().set(slots, values)

    def top(self, count: int) -> Array:
        """The slots of the greatest leaves, the greatest first. They are kept while they hold."""
        if count > self._top_is_good_for:
            self._top_is_good_for = count + count // 4  # the next caller may want a few more
            self._top = _top(self._nodes, self._first_leaf, self._top_is_good_for)
        return self._top[:count]


@routine
def _combine(nodes: Array, rule: int, parent: int) -> float:
    total = greatest = 0.0
    for child in range(parent * _FAN, (parent + 1) * _FAN):
        total += nodes[child]
        greatest = max(greatest, nodes[child])
    if rule == _SUM:
        return total
    if rule == _MAX or total == greatest:
        return greatest
    total = 0.0
    for child in range(parent * _FAN, (parent + 1) * _FAN):
        total += _weight(nodes[child], rule, greatest)
    return greatest + math.log2(total)


@routine
def _weight(node: float, rule: int, whole: float) -> float:
    if not node:
        return 0.0
    return node / whole if rule == _SUM else 2.0 ** (node - whole)


@kernel
def _set(nodes: Array, rule: int, changed: Array, values: Array) -> None:
    """Climb a level at a time. `changed` is overwritten with the parents that are left to do."""
    count, on_leaves = len(changed), True
    while count:
        parents = 0
        for i in range(count):
            node = changed[i]
            value = values[i] if on_leaves else _combine(nodes, rule, node)
            if value != nodes[node]:
                nodes[node] = value
                if node != _ROOT and not (parents and changed[parents - 1] == node // _FAN):
                    changed[parents] = node // _FAN
                    parents += 1
        count, on_leaves = parents, False


@kernel
def _find(nodes: Array, rule: int, first_leaf: int, points: Array) -> Array:
    slots = np.empty(len(points), np.int64)
    for i in range(len(points)):
        node, left = _ROOT, points[i]
        while node < first_leaf:
            first, passed = node * _FAN, 0.0
            node = first
            for child in range(first, first + _FAN):
                if nodes[child]:  # rounding may overshoot, but never onto an empty leaf
                    node, left = child, left - passed
                    passed = _weight(nodes[child], rule, nodes[_ROOT])
                    if left < passed:
                        break
        slots[i] = node - first_leaf
    return slots


@kernel
def _top(nodes: Array, first_leaf: int, count: int) -> Array:
    """Follow the best subtree down to its greatest leaf, and queue the subtrees passed over."""
    levels = int(math.log2(first_leaf) / math.log2(_FAN)) + 1
    room = 1 + count * levels * _FAN
    values, queued = np.empty(room), np.empty(room, np.int64)
    size = heaps.push(values, queued, 0, nodes[_ROOT], _ROOT) if nodes[_ROOT] else 0
    slots, found = np.empty(count, np.int64), 0
    while size and found < count:
        node = heaps.pop(values, queued, size)
        size -= 1
        while node < first_leaf:
            parent = node
            for child in range(parent * _FAN, (parent + 1) * _FAN):
                if node == parent and nodes[child] == nodes[parent]:
                    node = child
                elif nodes[child]:
                    size = heaps.push(values, queued, size, nodes[child], child)
        slots[found] = node - first_leaf
        found += 1
    return slots[:found]
