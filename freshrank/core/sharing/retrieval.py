"""UniRec in one follower, which counts the items just as the leader does and learns every click.

So it learns the very model that a single trainer would. The leader's copy is one batch behind,
until the next flush.
"""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.sharing.group import TrainerLostError
from freshrank.core.training.item_learning import learning_items
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, concat, from_bytes, take
from freshrank.kernels.tables import CHANGED, Snapshot, prefixed
from freshrank.schema.examples import NO_FEATURES, NO_VIEW, STEP, Examples, Step


class Retrieval:
    """The follower's side. It learns a batch a piece at a time, whenever it would wait."""

    def __init__(self, bundle: ModelBundle) -> None:
        assert bundle.unirec
        self._bundle, self._unirec = bundle, bundle.unirec
        self._work: Iterator[None] = iter(())
        self._spent_s = 0.0

    def begin(self, sightings: Examples) -> None:
        """The last batch must be `finish`ed."""
        self._work = learning_items(self._bundle, sightings._replace(item_names=defaultdict(str)))

    def go_on(self) -> bool:
        """Return whether there may be more to do."""
        self._spent_s -= time.thread_time()
        has_more = next(self._work, False) is None
        self._spent_s += time.thread_time()
        return has_more

    def finish(self, *, flush: bool = False) -> tuple[Snapshot, float]:
        """The changes since the last call, and the CPU time that they took."""
        while self.go_on():
            pass
        if flush:
            self._unirec.flush()
        own = prefixed("unirec", self._unirec.tables())
        changes = tables.snapshot(own, CHANGED)
        tables.mark_shipped(own, changes)
        for name in prefixed("unirec", self._unirec.vectors.tables()):
            changes[f"{name}.keys"] = _keys(self._bundle, changes[f"{name}.rows"])
        spent_s, self._spent_s = self._spent_s, 0
        return changes, spent_s


def sightings(counted: Examples, admitted: Array) -> Examples:
    """All that has changed the leader's items: those steps, and then the unshown items admitted."""
    kinds = counted.steps["kind"]
    seen = take(counted.steps, np.flatnonzero((kinds == Step.CLICKED) | (kinds == Step.SHOWN)))
    unshown = np.zeros(len(admitted), STEP)
    unshown["kind"], unshown["item"] = Step.SHOWN, admitted
    steps = concat([seen, unshown])
    steps["view_row"][steps["kind"] == Step.SHOWN], steps["features_row"] = NO_VIEW, NO_FEATURES
    return counted._replace(item_names={}).only(steps)


def take_changes(bundle: ModelBundle, parcel: Snapshot) -> None:
    """The leader's side. It leaves out the vectors of slots that have changed hands meanwhile."""
    for name, table in prefixed("unirec", bundle.unirec.tables() if bundle.unirec else {}).items():
        rows = parcel[f"{name}.rows"].view(np.int32).astype(np.int64)
        if not len(rows):
            continue
        if not 0 <= rows.min() <= rows.max() < len(table.dirty):
            raise TrainerLostError(f"a trainer sent rows that {name} does not have")
        values = from_bytes(parcel[f"{name}.values"], table.read(rows[:0]))
        if (keys := parcel.get(f"{name}.keys")) is not None:
            kept = np.flatnonzero(keys.view(np.int64) == _keys(bundle, rows))
            rows, values = (rows, values) if len(kept) == len(rows) else (rows[kept], values[kept])
        table.write(rows, values)
        table.dirty[rows] = CHANGED


def _keys(bundle: ModelBundle, slots: Array) -> Array:
    """The vectors' last row is of no slot, and holds zeros."""
    return bundle.items.table.keys.take(slots, mode="clip")
