import numpy as np
import pytest

from freshrank.kernels.trees import LevelSumTree, MaxTree, SumTree
from freshrank.state.items.changes import Changes, Reader


@pytest.mark.parametrize("size", [5, 64, 700])
def test_trees_match_a_scan_as_leaves_rise_fall_and_empty(size):
    random, leaves = np.random.default_rng(0), np.zeros(size)
    sums, levels, maxima = SumTree(size), LevelSumTree(size), MaxTree(size)
    for _ in range(20):
        slots = random.permutation(size)[: size // 5 + 2]
        leaves[slots] = random.uniform(1, 9, len(slots)) * (np.arange(len(slots)) % 3 > 0)
        for tree in (sums, maxima):
            tree.set(slots, leaves[slots])
        levels.set(slots, np.where(leaves > 0, 5000 + np.log2(leaves.clip(min=1)), 0)[slots])

        assert (sums.root, 2 ** (levels.root - 5000)) == pytest.approx([leaves.sum()] * 2)
        points, filled = random.random(50), np.flatnonzero(leaves)
        expected = np.searchsorted(leaves.cumsum(), points * leaves.sum()).tolist()
        for tree in (sums, levels):
            assert tree.find(points).tolist() == expected
            assert tree.find(np.array([0.0, 1.0])).tolist() == [filled[0], filled[-1]]
        for count in (3, 2, size):
            assert maxima.top(count).tolist() == np.argsort(-leaves)[: len(filled)][:count].tolist()


def test_a_sum_does_not_depend_on_how_its_leaves_came_to_be():
    values, direct, winding = np.random.default_rng(0).random(100), SumTree(100), SumTree(100)
    direct.set(np.arange(100), values)
    winding.set(np.arange(100), 1e18 * values)
    winding.set(np.arange(100)[::-1], values[::-1])
    assert winding.root == direct.root


def test_a_reader_gets_each_change_once_or_learns_that_it_missed_some():
    changes = Changes(4)
    prompt, late = Reader(changes), Reader(changes)
    changes.extend(np.array([7, 8, 9]))
    assert prompt.pop().tolist() == [7, 8, 9]
    assert not prompt.is_behind
    changes.append(1)
    changes.extend(np.array([2, 3]))
    assert (prompt.pop().tolist(), late.pop(), late.pop().tolist()) == ([1, 2, 3], None, [])


def test_the_kept_top_notices_any_one_leaf_that_enters_or_leaves_it():
    random, tree = np.random.default_rng(0), MaxTree(40)
    for slot in random.integers(40, size=(300, 1)):
        tree.set(slot, random.random(1))
        best = np.argsort(-tree.leaves)[: min(3, np.count_nonzero(tree.leaves))]
        assert tree.top(3).tolist() == best.tolist()
