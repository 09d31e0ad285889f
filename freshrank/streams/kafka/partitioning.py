"""Java's default partitioner, for one key. It loads no Numba, so that clients start fast."""

from functools import lru_cache

from kafka.partitioner import murmur2


@lru_cache(maxsize=1 << 16)
def partition_of(key: str, partitions: int) -> int:
    """The partition that Java's default partitioner gives this key."""
    return int(murmur2(key.encode()) & 0x7FFFFFFF) % partitions
