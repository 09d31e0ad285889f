"""An id's key: the 63-bit hash that stands for it inside the core. It loads no Numba."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest


def key_of(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 1


def keys_of(names: Iterable[str]) -> NDArray[Any]:
    hashes = np.fromiter(map(xxh3_64_intdigest, map(str.encode, names)), np.uint64)
    return (hashes >> np.uint64(1)).astype(np.int64)
