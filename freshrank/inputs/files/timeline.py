"""A log's events in the order in which they happen, sorted in bounded memory.

One pass samples the times and cuts them into stretches of about equal counts. A second deals the
events out to their stretches, on disk. Each stretch is then sorted on its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from freshrank.inputs.files.log import Log
from freshrank.inputs.files.spill import Spill
from freshrank.kernels.columns import Array, order_by

STRETCH_EVENTS = 1 << 19
_SAMPLES_PER_STRETCH = 1 << 12


def timeline(log: Log, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
    """Stretches of `Log.events`, none empty. One instant's events are always in the same one."""
    cuts, spill = _cuts(log, feedback_delay_ms), Spill()
    stretches: dict[int, list[Callable[[], pl.DataFrame]]] = defaultdict(list)
    for events in _gathered(log.events(feedback_delay_ms)):
        numbers = pl.Series(np.searchsorted(cuts, events["ts"].to_numpy(), side="right"))
        parts = events.with_columns(stretch=numbers).partition_by("stretch", as_dict=True)
        for (number,), part in parts.items():
            stretches[number].append(spill.put(part.drop("stretch")))
    for number in sorted(stretches):
        events = pl.concat([part() for part in stretches.pop(number)], rechunk=True)
        # At equal times feedback comes first; the rest keep the input's order, and slates whole.
        yield events[order_by(events["ts"].to_numpy(), events["kind"].to_numpy())]


def _gathered(chunks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """In a shuffled log every chunk has a part for every stretch, and each part costs a write."""
    held: list[pl.DataFrame] = []
    for chunk in chunks:
        held.append(chunk)
        if sum(map(len, held)) >= STRETCH_EVENTS:
            yield pl.concat(held)
            held = []
    if held:
        yield pl.concat(held)


def _cuts(log: Log, feedback_delay_ms: int) -> Array:
    if log.size <= STRETCH_EVENTS:
        return np.zeros(0, np.int64)
    step = max(STRETCH_EVENTS // _SAMPLES_PER_STRETCH, 1)
    times = (np.sort(events["ts"].to_numpy()) for events in log.timing().events(feedback_delay_ms))
    samples = np.sort(np.concatenate([chunk[::step].copy() for chunk in times]))
    return np.unique(samples[:: STRETCH_EVENTS // step])
