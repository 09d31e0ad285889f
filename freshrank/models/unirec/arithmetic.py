"""Loops over vectors of 32-bit floats, for kernels."""

from typing import Any

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import routine, summing_routine


@routine
def add(target: Array, factor: np.float32, vector: Array) -> None:
    for i in range(len(target)):
        target[i] += factor * vector[i]


@summing_routine
def dot(left: Array, right: Array) -> Any:
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total
