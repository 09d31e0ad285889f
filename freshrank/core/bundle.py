"""Everything that spans users. The trainer owns it; each worker holds a replica."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from freshrank.config import Settings
from freshrank.config.models import DeviceName
from freshrank.core.fingerprint import fingerprint_of
from freshrank.kernels.columns import from_bytes
from freshrank.kernels.tables import Snapshot, Table, load, prefixed
from freshrank.models.protocol import Model, served
from freshrank.models.registry import build_model, ranker_layout, resolve_device
from freshrank.schema.assignment import CONTROL_ARM, Assignment
from freshrank.state.items.stats import Items

if TYPE_CHECKING:
    from freshrank.models.unirec.model import UniRec


@dataclass
class _Shared:
    """What is the same for the bundles of all arms, and changes."""

    version: int = 0
    assignment: Assignment = field(default_factory=Assignment)


class ModelBundle:
    """The ranker, the item statistics and the UniRec model, with their version."""

    def __init__(self, settings: Settings, device: DeviceName) -> None:
        self.settings = settings
        self.model = build_model(settings, device)
        self.items = Items(settings)
        self.unirec = _build_unirec(settings, self.items, device)
        self.fingerprint = fingerprint_of(settings, ranker_layout(settings))
        self.arms: dict[str, ModelBundle] = {}  # those that can be served here, but the control
        self._shared = _Shared()

    @property
    def version(self) -> int:
        return self._shared.version

    @version.setter
    def version(self, number: int) -> None:
        self._shared.version = number

    @property
    def assignment(self) -> Assignment:
        """The split of the users that goes with this version."""
        return self._shared.assignment

    @assignment.setter
    def assignment(self, assignment: Assignment) -> None:
        self._shared.assignment = assignment

    def of_arm(self, name: str) -> "ModelBundle":
        """It stays the same object until the arm's settings or its ranker are replaced.

        An arm that is external, or that cannot be served here, raises KeyError.
        """
        return self if name == CONTROL_ARM else self.arms[name]

    def with_ranker(self, settings: Settings, model: Model) -> Self:
        """An arm's bundle, which shares the items, UniRec and the version with this one."""
        arm = copy.copy(self)
        arm.settings, arm.model, arm.arms = settings, model, {}
        return arm

    def tables(self) -> dict[str, Table]:
        return {
            **prefixed("model", self.model.tables()),
            **prefixed("items", self.items.tables()),
            **prefixed("unirec", self.unirec.tables() if self.unirec else {}),
        }

    def served_tables(self) -> dict[str, Table]:
        return served(self.tables())

    def weights(self) -> dict[str, Table]:
        """What gradients have shaped, as against what has only been counted."""
        return {name: table for name, table in self.tables().items() if table.trained}

    def load_weights(self, snapshot: Snapshot) -> None:
        load(self.weights(), snapshot, whole=True)
        self.reset_moved_items(snapshot)

    def reset_moved_items(self, snapshot: Snapshot) -> None:
        """UniRec's vectors are by slot. Blank those whose slot has changed hands since then."""
        if self.unirec:
            then = snapshot["items.items.rows"].astype(np.int64)
            values = from_bytes(
                snapshot["items.items.values"], self.tables()["items.items"].read(then[:0])
            )
            self.unirec.vectors.reset(then[values["key"] != self.items.keys(then)])

    def dropped_updates(self) -> int:
        return count_dropped(self.tables())

    def count_items(self) -> tuple[int, int]:
        """All of them, and the frequent ones."""
        return self.items.count()


def count_dropped(tables: Mapping[str, Table]) -> int:
    """How many updates were left out because they were not finite."""
    counters = [table for name, table in tables.items() if name.split(".")[-1] == "dropped"]
    return sum(int(table.read(np.arange(1))[0]) for table in counters)


def _build_unirec(settings: Settings, items: Items, device: DeviceName) -> "UniRec | None":
    if not settings.learned_retrieval:
        return None

    from freshrank.models.unirec.model import UniRec

    history, seed, where = settings.history, settings.seed, resolve_device(device)
    return UniRec(settings.unirec, items, history, seed, where, threads=settings.threads)
