from collections import deque

import numpy as np
import pytest
import torch

from freshrank.models.engines import staging as module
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


def test_pinned_memory_is_not_written_again_before_a_slow_device_has_copied_it(monkeypatch):
    """This device does nothing until the host waits for it."""
    queue, copy, seen = deque(), torch.Tensor.copy_, []

    class Event:
        def record(self):
            queue.append(self)

        def synchronize(self):
            while self in queue:
                queue.popleft()()

        def __call__(self):
            """The device has got this far."""

    def copy_later(target, source, non_blocking):
        queue.append(lambda: copy(target, source))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(module, "_Parcel", module._PinnedParcel)
    staging = Staging([(1,)], [np.zeros(0, np.int64)], torch.device("cpu"))
    for number in range(10):
        staging.send([np.array([number])])
        queue.append(lambda: seen.append(int(staging.tensors[0])))
    assert len(seen) <= 8  # the host is ahead by two or more
    for work in queue:
        work()
    assert seen == list(range(10))
