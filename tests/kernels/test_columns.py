from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels.columns import (
    Array,
    Ragged,
    concat,
    flatten,
    gather,
    length,
    order_by,
    take,
    unflatten,
)
from freshrank.schema.features import Batch

PAIR = np.dtype([("key", "<i8"), ("weight", "<f4")])
lists_of_rows = st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), max_size=6)


class Inner(NamedTuple):
    tokens: Ragged
    records: Array


class Outer(NamedTuple):
    inner: Inner
    matrix: Array
    no_width: Array


def columns_of(rows):
    records = np.array([(len(row), 0.5) for row in rows], PAIR)
    matrix = np.array([[*row, 0, 0][:2] for row in rows], np.int64).reshape(-1, 2)
    return Outer(Inner(Ragged.of(rows), records), matrix, np.zeros((len(rows), 0), np.float32))


def plain(columns):
    if isinstance(columns, tuple):
        return [type(columns), *map(plain, columns)]
    return columns.dtype, columns.shape, columns.tolist()


@given(lists_of_rows, st.data())
def test_take_picks_rows_as_a_list_would(rows, data):
    picks = data.draw(st.lists(st.integers(0, len(rows) - 1))) if rows else []
    taken = take(columns_of(rows), np.array(picks, np.int64))
    assert plain(taken) == plain(columns_of([rows[pick] for pick in picks]))
    assert length(taken) == len(picks)


@pytest.mark.parametrize("row", [-1, 2])
def test_taking_a_ragged_row_that_is_not_there_is_an_error(row):
    with pytest.raises(IndexError):
        take(Ragged.of([[1], [2, 3]]), np.array([row]))


@given(st.lists(lists_of_rows, min_size=1, max_size=4))
def test_concat_joins_batches_as_lists_would(parts):
    joined = concat([columns_of(rows) for rows in parts])
    assert plain(joined) == plain(columns_of([row for rows in parts for row in rows]))


@given(lists_of_rows)
def test_a_batch_survives_being_flattened_to_bytes(rows):
    arrays = flatten(columns_of(rows), "batch")
    assert {array.dtype for array in arrays.values()} == {np.dtype(np.uint8)}
    assert plain(unflatten(arrays, "batch", like=columns_of([]))) == plain(columns_of(rows))


@given(lists_of_rows)
def test_ragged_rows_survive_being_stored_as_words(rows):
    stored = [words or None for words in Ragged.of(rows).to_words()]
    restored = Ragged.from_words(stored)
    assert [restored.row(row).tolist() for row in range(length(restored))] == rows


@pytest.mark.parametrize("size", [0, 7, 3000])
@pytest.mark.parametrize("spread", [1, 50, 1 << 24, 1 << 62])
def test_order_by_is_a_stable_sort_whether_or_not_a_row_fits_one_word(size, spread):
    first, second = np.random.default_rng(0).integers(-spread, spread, (2, size))
    expected = sorted(range(size), key=lambda row: (first[row], second[row]))
    assert order_by(first, second).tolist() == expected


def test_gather_joins_the_chosen_rows_of_several_batches():
    def batch(numbers):
        rows = Batch.blank(len(numbers), 2)
        rows.views.history[:] = np.array(numbers)[:, None, None]
        return rows._replace(attributes=Ragged.of([[number] * number for number in numbers]))

    joined = gather([(batch([1, 2, 3]), np.array([2, 0, 2])), (batch([4, 5]), np.array([1]))])
    assert joined.views.history[:, 2, 1].tolist() == [3, 1, 3, 5]
    assert joined.attributes.values.tolist() == [3, 3, 3, 1, 3, 3, 3, 5, 5, 5, 5, 5]
