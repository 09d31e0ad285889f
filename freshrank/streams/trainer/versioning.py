"""What goes into each model version, once the gates have let it through."""

from freshrank.core.fingerprint import Part
from freshrank.core.lineup import Lineup
from freshrank.core.training.gates import Gates
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.streams.topics.versions import Version

LEDGER = "ledger."  # begins the names of the tables that only a later trainer needs


def next_version(trainer: Trainer, gates: Gates, last: Lineup, *, whole: bool) -> Version | None:
    """Give the model the next number and copy its rows.

    None if the control is held, and the workers would gain nothing for any other arm.
    """
    bundle, lineup = trainer.bundle, trainer.split.lineup()
    if gates.control.holding and lineup == last and not any(map(gates.passes, lineup.rankers())):
        return None
    whole |= gates.needs_snapshot
    shared = _shared_tables(trainer)
    rows = tables.snapshot(shared, tables.SHIPPED if whole else tables.CHANGED)
    tables.mark_shipped(shared, rows)
    rows |= gates.ship(lineup.rankers(), whole=whole)
    for key in lineup.rankers():  # they are small, and a newcomer's must all be there
        rows |= tables.snapshot(_in_ledger(trainer.moments(key)))
    bundle.version += 1
    base = None if whole else bundle.version - 1
    return Version(bundle.version, base, bundle.fingerprint, rows, lineup=lineup)


def whole_version(trainer: Trainer, gates: Gates) -> Version:
    """A snapshot of the version that was just made."""
    bundle, lineup = trainer.bundle, trainer.split.lineup()
    rows = tables.snapshot(_shared_tables(trainer)) | gates.served(lineup.rankers())
    for key in lineup.rankers():
        rows |= tables.snapshot(_in_ledger(trainer.moments(key)))
    return Version(bundle.version, None, bundle.fingerprint, rows, lineup=lineup)


def _shared_tables(trainer: Trainer) -> dict[str, tables.Table]:
    """What all arms serve with, and what else a trainer needs to go on with exact counts."""
    served = trainer.bundle.served_tables().items()
    shared = {name: table for name, table in served if not Part.RANKER.owns(name)}
    return shared | _in_ledger(trainer.ledger())


def _in_ledger(own: dict[str, tables.Table]) -> dict[str, tables.Table]:
    return {LEDGER + name: table for name, table in own.items()}
