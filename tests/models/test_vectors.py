import math

import numpy as np
import pytest

from freshrank.kernels.jit import kernel
from freshrank.models.linear.vectors import (
    count_not_finite,
    exp,
    finite_or_zero,
    lanes_for,
    load,
    load_columns,
    log,
    store,
    store_columns,
    width,
)


@kernel
def formula(values, lanes, out):
    like = lanes_for(lanes, 0.0)
    a, b = load(values, 0, like), load(values, width(like), like)
    store(out, 1, min(max(math.sqrt(a) * b - 1 / a + 0.1, -2), b))
    return log(exp(a) + 1)[width(like) - 1]


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1), (np.float32, 2), (np.float64, 3)])
def test_vectors_compute_what_numpy_does_in_the_same_precision(dtype, size):
    for values in np.random.default_rng(0).lognormal(size=(50, 2 * size)).astype(dtype):
        (a, b), out = values.reshape(2, size), np.zeros(size + 2, dtype)
        assert formula(values, (0,) * size, out) == pytest.approx(np.logaddexp(0, a[-1]))
        expected = np.minimum(np.maximum(np.sqrt(a) * b - 1 / a + dtype(0.1), -2), b)
        assert out.tolist() == [0, *expected.tolist(), 0]


def test_clamping_does_not_hide_a_nan():
    out = np.zeros(4, np.float32)
    formula(np.float32([np.nan, 1, 1, 1]), (0, 0), out)
    assert np.isnan(out).tolist() == [False, True, False, False]


def test_columns_are_read_and_written_across_the_heads():
    @kernel
    def mingle(table):
        left, right = load_columns(table, 1, lanes_for((0, 0, 0), 0.0))
        store_columns(table, 0, right, left * 10)

    table = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    mingle(table)
    assert table.tolist() == [[[7, 60], [9, 80], [11, 100]], [[6, 7], [8, 9], [10, 11]]]


def test_each_head_that_is_not_finite_is_zeroed_and_counted():
    @kernel
    def clean(values):
        lanes = load(values, 0, lanes_for((0, 0), 0.0))
        kept = finite_or_zero(lanes)
        return kept[0], kept[1], count_not_finite(lanes)

    assert clean(np.array([1.0, 2.0])) == (1, 2, 0)
    assert clean(np.array([np.inf, 2.0])) == (0, 2, 1)
    assert clean(np.array([-np.inf, np.nan])) == (0, 0, 2)
