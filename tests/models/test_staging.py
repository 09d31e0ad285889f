import numpy as np
import pytest
import torch

from freshrank.models.engines.staging import Staging


def test_nothing_is_left_of_larger_arrays_that_were_sent_before():
    random, shapes, kinds = np.random.default_rng(0), [(5,), (2, 4, 3)], [bool, np.int64]
    staging = Staging(shapes, [np.zeros(0, kind) for kind in kinds], torch.device("cpu"))
    for _ in range(30):
        sizes = [random.integers(np.add(shape, 1)) for shape in shapes]
        arrays = [random.integers(1, 9, size).astype(kinds[len(size) > 1]) for size in sizes]
        staging.send(arrays)
        for array, tensor in zip(arrays, staging.tensors, strict=True):
            spare = np.subtract(tensor.shape, array.shape)
            assert np.array_equal(tensor, np.pad(array, [(0, extra) for extra in spare]))


def test_an_array_that_does_not_fit_is_refused():
    staging = Staging([(2,)], [np.zeros(0)], torch.device("cpu"))
    with pytest.raises(ValueError, match="broadcast"):
        staging.send([np.zeros(3)])
