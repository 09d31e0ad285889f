"""A log's events in the order in which they happen, in bounded memory.

Polars' own streaming sort holds all its rows, so it is given one stretch of time after another.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from freshrank.inputs.files.log import SAMPLING, Log
from freshrank.inputs.files.spill import Spill

STRETCH_EVENTS = 1 << 19


def timeline(log: Log, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
    """Stretches of `Log.events`, none empty. One instant's events are always in the same one."""
    cuts, spill = np.sort(np.concatenate(log.times))[:: max(STRETCH_EVENTS // SAMPLING, 1)], Spill()
    stretches: dict[int, list[Callable[[], pl.DataFrame]]] = defaultdict(list)
    for events in log.events(feedback_delay_ms):
        numbers = pl.Series(cuts[1:].searchsorted(events["ts"].to_numpy(), side="right"))
        parts = events.with_columns(stretch=numbers).partition_by("stretch", as_dict=True)
        for (number,), part in parts.items():
            stretches[number].append(spill.put(part.drop("stretch")))
    for number in sorted(stretches):
        events = pl.concat([part() for part in stretches.pop(number)], how="diagonal", rechunk=True)
        # At equal times feedback comes first; the rest keep the input's order, and slates whole.
        yield events.sort(pl.col("ts") * 8 + pl.col("kind"), maintain_order=True)
