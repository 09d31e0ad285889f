"""How one call is timed. It imports no freshrank, so the release can be timed with it too."""

import statistics
import time
from collections.abc import Callable, Iterator

Figures = Iterator[tuple[str, float]]  # each is a time, so less is better


def median_ms(call: Callable[[int], object], most: int = 500, budget_s: float = 1.5) -> float:
    """Elapsed time. `call` is given a new number each time, and its first run does not count."""
    call(most)
    times_ms, deadline = [], time.perf_counter() + budget_s
    while len(times_ms) < most and (len(times_ms) < 3 or time.perf_counter() < deadline):
        started = time.perf_counter()
        call(len(times_ms))
        times_ms.append(1000 * (time.perf_counter() - started))
    return statistics.median(times_ms)


def cpu_us_each(count: int, work: Callable[[], object]) -> float:
    """Every thread of this process counts."""
    started = time.process_time()
    work()
    return 1e6 * (time.process_time() - started) / count
