"""What goes into each model version, once the gate has let it through."""

import logging

from freshrank.core.training.gate import Gate
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.streams.topics.versions import Version

LEDGER = "ledger."  # begins the names of the tables that only a later trainer needs
_log = logging.getLogger(__name__)


def shipped_tables(trainer: Trainer) -> dict[str, tables.Table]:
    """What the workers serve, and what else a trainer needs to go on with exact counts."""
    ledger = {LEDGER + name: table for name, table in trainer.ledger().items()}
    return trainer.bundle.served_tables() | ledger


def next_version(trainer: Trainer, gate: Gate, *, whole: bool, was_held: bool) -> Version | None:
    """Give the model the next number and copy its rows, unless the gate holds it back."""
    bundle = trainer.bundle
    gate.judge(bundle.model, trainer.recent)
    if gate.holding:
        if not was_held:
            _log.error("The model is clearly worse than version %d, which stays.", bundle.version)
        return None
    shipped = shipped_tables(trainer)
    rows = tables.snapshot(shipped, tables.SHIPPED if whole else tables.CHANGED)
    tables.mark_shipped(shipped, rows)
    gate.serve(rows, whole=whole)
    bundle.version += 1
    return Version(bundle.version, None if whole else bundle.version - 1, bundle.fingerprint, rows)


def whole_version(trainer: Trainer) -> Version:
    """A snapshot of the version that was just made."""
    bundle = trainer.bundle
    return Version(
        bundle.version, None, bundle.fingerprint, tables.snapshot(shipped_tables(trainer))
    )
