"""Waiting for other processes, without taking the CPU that they need."""

import time

_SHORTEST_S, _LONGEST_S, _REST_FACTOR = 0.1, 2.0, 4


def attempts(patience_s):
    """Yields until the time is up. The longer an attempt has taken, the longer is the rest."""
    deadline = time.monotonic() + patience_s
    while (began := time.monotonic()) < deadline:
        yield
        time.sleep(min(max(_REST_FACTOR * (time.monotonic() - began), _SHORTEST_S), _LONGEST_S))


def eventually(condition, patience_s=120):
    """Its first truthy result."""
    for _ in attempts(patience_s):
        if result := condition():
            return result
    raise AssertionError(f"it did not come true within {patience_s} s")
