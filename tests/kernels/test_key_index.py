import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels.key_index import MISSING, KeyIndex, numbered

KEYS = st.lists(st.integers(-3, 40) | st.sampled_from([2**63 - 1, -(2**63)]), max_size=30)


def test_keys_are_numbered_as_they_first_appear():
    numbers, firsts = numbered(np.array([7, 0, 7, -1, 0]))
    assert (numbers.tolist(), firsts.tolist()) == ([0, 1, 0, 2, 1], [0, 1, 3])


def test_a_long_column_is_numbered_alike_piece_by_piece(monkeypatch):
    monkeypatch.setattr("freshrank.kernels.key_index._AT_ONCE", 2)
    numbers, firsts = numbered(np.array([7, 0, 7, -1, 0, 0, 5]))
    assert (numbers.tolist(), firsts.tolist()) == ([0, 1, 0, 2, 1, 1, 3], [0, 1, 3, 6])


@given(st.lists(st.tuples(KEYS, KEYS), max_size=12))
def test_it_behaves_as_a_dict_through_growth_and_removals(rounds):
    index, expected, used = KeyIndex(), {}, 0
    for added, removed in rounds:
        firsts = []
        for row, key in enumerate(added):
            if key not in expected:
                expected[key], used = used, used + 1
                firsts.append(row)
        found = index.add(np.array(added, np.int64))
        assert found.numbers.tolist() == [expected[key] for key in added]
        assert found.firsts.tolist() == firsts

        popped = index.pop(np.array(removed, np.int64))
        assert popped.tolist() == [expected.pop(key, MISSING) for key in removed]
        assert sorted(index.numbers().tolist()) == sorted(expected.values())
        assert len(index) == len(expected)

        for key in removed[:3]:
            assert index.find_one(key) == expected.get(key, MISSING)
            if key not in expected:
                expected[key], used = index.add_one(key), used + 1
                assert index.find_one(key) == expected[key] == used - 1
