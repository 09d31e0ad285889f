"""Keeps the rankers' tables of all trainers alike, by the rule of each."""

from collections.abc import Mapping, Sequence

from freshrank.core.sharing.group import Group
from freshrank.core.sharing.networks import Networks
from freshrank.core.sharing.ring import Ring
from freshrank.core.sharing.rows import SharedRows
from freshrank.core.sharing.rules import When, rules_for, shared_when
from freshrank.kernels.tables import Snapshot, Table

_RING = "factors.labels", "factors.rows", "factors.totals"


class Exchange:
    """One trainer's side of the exchange. All must hold the same tables when it is made."""

    def __init__(self, tables: Mapping[str, Table], group: Group) -> None:
        self._group = group
        self._networks = Networks(shared_when(tables, When.ALL_REDUCED), group)
        self._shared = {
            names[0]: SharedRows({name: tables[name] for name in names}, rule)
            for names, rule in rules_for(list(tables)).items()
            if rule.when in (When.EACH_ROUND, When.EACH_BATCH)
        }
        rankers = [name.removesuffix(_RING[0]) for name in tables if name.endswith(_RING[0])]
        self._rings = [Ring(*(self._shared[own + name] for name in _RING)) for own in rankers]
        self._turn = 0

    def combine(self, *, ends_batch: bool, has_learned: bool = True) -> None:
        """Swap the changes with the other trainers, and merge them. All must call it."""
        parcel: Snapshot = {}
        with self._networks.combining():
            for shared in self._shared.values():
                if ends_batch or (has_learned and shared.rule.when == When.EACH_ROUND):
                    parcel |= shared.changes()
            self._merge(self._group.share(parcel))

    def _merge(self, parcels: Sequence[Snapshot]) -> None:
        self._turn += 1
        first = self._turn % len(parcels)
        ordered = [*parcels[first:], *parcels[:first]]
        changes = {one: list(map(one.within, ordered)) for one in self._shared.values()}
        for ring in self._rings:
            ring.renumber(changes)
        for shared, own in changes.items():
            shared.merge([change for change in own if change])
