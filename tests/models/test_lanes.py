import numba
import numpy as np

from freshrank.models.lanes import WIDTH, exp, floats, total, zeros


@numba.njit
def exponentials(x):
    lanes = zeros(1, len(x))[0]
    for i, j in np.ndindex(x.shape):
        floats(lanes)[i, j] = x[i, j]
    summed = 0.0
    for i in range(len(x)):
        lanes[i] = exp(lanes[i])
        summed += total(lanes[i])
    return floats(lanes), summed


def test_exp_is_as_exact_as_a_float32_and_gives_zero_for_what_is_negligible():
    x = np.linspace(-29.9, 0, 100 * WIDTH, dtype=np.float32).reshape(-1, WIDTH)
    found, summed = exponentials(x)
    np.testing.assert_allclose(found, np.exp(x), rtol=2e-6)
    np.testing.assert_allclose(summed, np.exp(x).sum(), rtol=1e-6)
    assert not exponentials(np.float32([[-31, -1e9] * (WIDTH // 2)]))[0].any()
