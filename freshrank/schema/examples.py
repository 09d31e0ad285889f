"""What a worker tells the trainer: raw ids and the user's side of each event, in time order."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, concat, length, order_by, take
from freshrank.kernels.key_index import numbered
from freshrank.schema.features import HEADS, UserFeatures

NO_VIEW = -1
SERIAL_BITS = 50  # below the partition's number, so that serials are unique across partitions


class Step(IntEnum):
    CLICKED = 0  # a click, as soon as it happens, whether or not it has an impression
    CORRECTED = 1  # feedback that came after its impression's window closed
    CLOSED = 2  # an impression's window closed with these labels
    SHOWN = 3
    CLOSED_EARLY = 4  # closed ahead of the clock: the stream was quiet, or the journal was full
    FORGOTTEN = 5  # its user was erased while its window was open


_NEEDS_VIEW = np.isin(list(Step), [Step.CLICKED, Step.CORRECTED, Step.SHOWN])

STEP = np.dtype(
    [
        ("at", "<i8"),
        ("serial", "<i8"),  # numbers the event; a label carries that of its impression
        ("item", "<i8"),
        ("view_row", "<i4"),  # the rows of a slate share one; a label has none
        ("position", "<i4"),
        ("kind", "<i4"),
        ("labels", "<i2", (HEADS,)),
    ]
)


class Examples(NamedTuple):
    steps: Array  # STEP
    views: UserFeatures
    item_names: dict[int, str]

    @staticmethod
    def none(history: int) -> "Examples":
        return Examples(np.zeros(0, STEP), UserFeatures.blank(0, history), {})

    @staticmethod
    def merged(parts: Sequence["Examples"]) -> "Examples":
        """Interleave by time. Steps at the same time keep the order of `parts`."""
        if len(parts) == 1:
            return parts[0]
        steps = concat([part.steps for part in parts])
        first_views = np.cumsum([0, *(length(part.views) for part in parts[:-1])])
        shift = np.repeat(first_views, [len(part.steps) for part in parts])
        steps["view_row"] += np.where(steps["view_row"] == NO_VIEW, 0, shift).astype(np.int32)
        names: dict[int, str] = {}
        for part in parts:
            names |= part.item_names
        return Examples(
            take(steps, order_by(steps["at"])), concat([part.views for part in parts]), names
        )

    def malformed(self) -> Array:
        """Which steps no worker can have meant: kernels would read out of bounds for them."""
        kinds, rows = self.steps["kind"], self.steps["view_row"]
        needs_view = _NEEDS_VIEW.take(kinds, mode="clip")
        fits = np.where(needs_view, (rows >= 0) & (rows < length(self.views)), rows == NO_VIEW)
        marked: Array = ~fits | (kinds < 0) | (kinds >= len(Step))
        return marked

    def between(self, start: int, stop: int) -> "Examples":
        """Those steps, with only the views and names that they use."""
        if start == 0 and stop >= len(self.steps):
            return self
        steps = self.steps[start:stop].copy()
        viewed = np.flatnonzero(steps["view_row"] != NO_VIEW)
        views = steps["view_row"][viewed].astype(np.int64)
        steps["view_row"][viewed], firsts = numbered(views)
        # A label, which has no view, needs no name either: its impression brought that.
        known, items = self.item_names, steps["item"][viewed].tolist()
        names = {item: known[item] for item in items if item in known}
        return Examples(steps, take(self.views, views[firsts]), names)
