import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.models.features.crosses import BIAS, BIAS_NOW, USER, USER_NOW, VALUES, Features
from freshrank.models.features.slots import AHEAD, locate


def features(starts, keys, groups):
    return Features(np.array(starts), np.array(keys), np.int8(groups), np.float32(VALUES[groups]))


@settings(deadline=None)
@given(st.integers(0, 2**63 - 1), st.integers(1, 2**31))
def test_a_slot_is_the_remainder_of_its_key(key, size):
    keys = [key, key - key % size, max(key - key % size - 1, 0), 2**63 - 1]
    slots = locate(features([0, 4], keys, [BIAS] * 4), np.arange(1), size, False)
    assert slots.values[:4].tolist() == [one % size for one in keys]


def test_slots_follow_the_walk_and_leave_out_the_copies():
    rows = features([0, 3, 4, 5], [11, 12, 13, 14, 15], [BIAS, USER, USER_NOW, BIAS_NOW, BIAS])
    slots = locate(rows, np.array([2, 0, 1, 0]), 10, False)
    assert slots.starts.tolist() == [0, 1, 3, 3, 5]
    assert (slots.values[:-AHEAD].tolist(), slots.widest) == ([5, 1, 2, 1, 2], 2)
    with_copies = locate(rows, np.array([2, 0, 1, 0]), 10, True)
    assert with_copies.values[:-AHEAD].tolist() == [5, 1, 2, 3, 4, 1, 2, 3]
