"""The live class of each impression's user and item, as it stood when the row was shown."""

from enum import IntEnum

import numpy as np

from freshrank.config import Settings
from freshrank.kernels import tables
from freshrank.kernels.columns import Array
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.stats import Items


class UserClass(IntEnum):
    """How regular the gaps between a user's clicks are."""

    NON_UNIFORM = 0
    UNIFORM = 1
    UNKNOWN = 2  # too few clicks so far for their gaps to have a variance


def user_classes(examples: Examples) -> Array:
    steps = examples.steps
    facts = examples.views.facts[steps["view_row"][steps["kind"] == Step.SHOWN]]
    return np.where(facts["variance"] < 0, UserClass.UNKNOWN, facts["uniform"])


class ItemClasses:
    """A copy of the trainer's item counts, which unlike those can be read within a batch."""

    def __init__(self, settings: Settings, start: Items) -> None:
        self._items = Items(settings)
        tables.load(self._items.tables(), tables.snapshot(start.tables()), whole=True)

    def are_frequent(self, examples: Examples) -> Array:
        """For each impression, its item's class from the clicks before that instant."""
        items, steps = self._items, examples.steps
        steps = steps[np.isin(steps["kind"], (Step.SHOWN, Step.CLICKED))]
        # With no feedback delay a click comes ahead of its own impression: put it behind.
        steps = steps[np.lexsort((steps["kind"] == Step.CLICKED, steps["at"]))]
        keys, clicked = steps["item"].copy(), steps["kind"] == Step.CLICKED
        frequent, start = np.zeros(len(steps), bool), 0
        while start < len(steps):  # classes hold from one cut to the next
            cuts = np.flatnonzero(clicked[start:])[self._clicks_before_cut() :]
            part = slice(start, start + cuts[0] + 1 if len(cuts) else len(steps))
            frequent[part] = items.are_frequent(items.slots(keys[part]))
            items.observe(keys[part], clicked[part], examples.item_names)
            start = part.stop
        shown: Array = frequent[~clicked]
        return shown

    def _clicks_before_cut(self) -> int:
        (totals,) = self._items.tables()["totals"].read(np.zeros(1, np.int64))
        return int(totals["next_cut"] - totals["clicks"])
