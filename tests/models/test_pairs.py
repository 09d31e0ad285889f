import math

import numpy as np
import pytest

from freshrank.kernels.jit import kernel
from freshrank.models.linear.pairs import finite, load, load_columns, store, store_columns


@kernel
def formula(values, out):
    a, b = load(values, 0), load(values, 2)
    store(out, 1, min(max(math.sqrt(a) * b - 1 / a + 0.1, -2), b))
    return (a + 0.1)[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pairs_compute_what_numpy_does_in_the_same_precision(dtype):
    for values in np.random.default_rng(0).lognormal(size=(50, 4)).astype(dtype):
        (a, b), out = values.reshape(2, 2), np.zeros(4, dtype)
        assert formula(values, out) == float(a[1] + dtype(0.1))
        expected = np.minimum(np.maximum(np.sqrt(a) * b - 1 / a + dtype(0.1), -2), b)
        assert out.tolist() == [0, *expected.tolist(), 0]


def test_clamping_does_not_hide_a_nan():
    out = np.zeros(4)
    formula(np.array([np.nan, 1, 1, 1]), out)
    assert np.isnan(out).tolist() == [False, True, False, False]


def test_columns_are_read_and_written_across_the_heads():
    @kernel
    def mingle(table):
        left, right = load_columns(table, 1)
        store_columns(table, 0, right, left * 10)

    table = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    mingle(table)
    assert table.tolist() == [[[5, 40], [7, 60]], [[4, 5], [6, 7]]]


def test_each_head_that_is_not_finite_is_zeroed_and_counted():
    @kernel
    def clean(values):
        kept, lost = finite(load(values, 0))
        return kept[0], kept[1], lost

    assert clean(np.array([1.0, 2.0])) == (1, 2, 0)
    assert clean(np.array([np.inf, 2.0])) == (0, 2, 1)
    assert clean(np.array([-np.inf, np.nan])) == (0, 0, 2)
