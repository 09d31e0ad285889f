"""What goes into each model version, once the gate has let it through."""

import logging
from typing import NamedTuple

from freshrank.core.training.gate import Gate
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables

_log = logging.getLogger(__name__)


class Rows(NamedTuple):
    tables: tables.Snapshot
    base: int | None  # the version that they change; with none, they are the whole model


def shipped_tables(trainer: Trainer) -> dict[str, tables.Table]:
    """What the workers serve, and what else a trainer needs to go on with exact counts."""
    return trainer.bundle.served_tables() | tables.prefixed("ledger", trainer.ledger())


def next_version(trainer: Trainer, gate: Gate, *, whole: bool, was_held: bool) -> Rows | None:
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
    return Rows(rows, None if whole else bundle.version - 1)


def all_rows(trainer: Trainer) -> Rows:
    """Of the version that was just made."""
    return Rows(tables.snapshot(shipped_tables(trainer)), None)
