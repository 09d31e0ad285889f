"""Deltas give back the new value exactly, and are small where little has changed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels.diff import diff, patch

PIECES = st.lists(st.sampled_from([b"\0" * 8, b"a word. " * 5, b"abc"]) | st.binary(max_size=24))


@given(PIECES, PIECES, PIECES, PIECES, st.booleans())
def test_a_patch_gives_the_new_value(first, dropped, last, added, in_words):
    def joined(*parts):
        return b"".join(one * 8 if in_words else one for part in parts for one in part)

    old, new = joined(first, dropped, last), joined(last, added, first, last)
    assert patch(old, diff(old, new)) == new


def test_a_delta_of_another_value_or_a_damaged_one_gives_nothing():
    old = np.random.default_rng(0).bytes(800)
    delta = diff(old, old + b"and more")
    assert patch(old[:400] + bytes(400), delta) is None
    assert patch(b"", delta) is None
    assert patch(old, delta[:-1]) is None
    assert patch(old, b"no delta") is None


@pytest.mark.parametrize("kinds", [1, 2, 30, 1 << 60], ids=["equal", "two", "few", "distinct"])
@pytest.mark.parametrize("slid", [1, 40])
def test_rows_that_look_alike_and_slide_cost_only_the_new_ones(kinds, slid):
    random = np.random.default_rng(0)
    rows = np.tile(random.integers(1 << 62, size=4), (8000 + slid, 1))
    rows[:, 1] = random.integers(kinds, size=len(rows))
    old, new = (b"the head" + part.tobytes() + b"the rest" for part in (rows[:8000], rows[slid:]))
    assert len(diff(old, new)) < 60 + 12 * slid


def test_bytes_that_shift_by_less_than_a_word_are_found():
    tail = np.random.default_rng(0).bytes(3000)
    assert len(diff(b"short" + tail, b"longer" + tail)) < 40
