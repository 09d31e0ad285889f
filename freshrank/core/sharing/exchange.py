"""Keeps the tables of all trainers alike, by the rule of each."""

from collections.abc import Mapping, Sequence

from freshrank.core.sharing.ring import Ring
from freshrank.core.sharing.rows import SharedRows
from freshrank.core.sharing.rules import When, rules_for
from freshrank.kernels.tables import Snapshot, Table

_RING = "factors.labels", "factors.rows", "factors.totals"


def handed_over(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Those that a follower needs. Only UniRec reads the items' statistics."""
    has_unirec = any(name.startswith("unirec.") for name in tables)
    return {
        name: tables[name]
        for names, rule in rules_for(list(tables)).items()
        for name in names
        if rule.when != When.NEVER and (has_unirec or not name.startswith("items."))
    }


class Exchange:
    """One trainer's side of the exchange. All must hold the same tables when it is made."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._shared = {
            names[0]: SharedRows({name: tables[name] for name in names}, rule)
            for names, rule in rules_for(list(tables)).items()
            if rule.when != When.AT_START
        }
        rankers = [name.removesuffix(_RING[0]) for name in tables if name.endswith(_RING[0])]
        self._rings = [Ring(*(self._shared[own + name] for name in _RING)) for own in rankers]
        self._turn = 0

    def changes(self, *times: When) -> Snapshot:
        """This trainer's, in the tables that are shared at those times."""
        parcel: Snapshot = {}
        for shared in self._shared.values():
            if shared.rule.when in times:
                parcel |= shared.changes()
        return parcel

    def merge(self, parcels: Sequence[Snapshot]) -> None:
        """Take in the changes of all trainers, this one's among them. It may rewrite them."""
        self._turn += len(parcels) > 1
        first = self._turn % len(parcels)
        ordered = [*parcels[first:], *parcels[:first]]
        changes = {one: list(map(one.within, ordered)) for one in self._shared.values()}
        for ring in self._rings:
            ring.renumber(changes)
        for shared, own in changes.items():
            shared.merge([change for change in own if change])
