"""What goes into each model version, once the gates have let it through."""

import logging

import numpy as np

from freshrank.core.fingerprint import Part
from freshrank.core.lineup import Lineup
from freshrank.core.training import carry_over
from freshrank.core.training.gates import Gates
from freshrank.core.training.stored import learned_by
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.kernels.columns import as_bytes
from freshrank.streams.topics.control import Promotion
from freshrank.streams.topics.reports import announce, now_ms
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.topics.versions import Version

LEDGER = "ledger."  # begins the names of the tables that only a later trainer needs
YOUNG = 10_000  # impressions, before which a network changes too fast to wait
MOST_BEHIND = 4096  # impressions that the workers' networks may lack
_log = logging.getLogger(__name__)


def prepare(trainer: Trainer, gates: Gates, report: TrainerReport, order: Promotion | None) -> bool:
    """Judge the rankers, answer the order and decide the split, all for the next version.

    Return whether one can be made. It needs weights for the control, which stands in for any arm.
    """
    served, own = report.served, trainer.bundle.fingerprint
    report.warm_up_left = carry_over.warm_up_left(trainer.tally, own, served) if served else 0
    if not report.warm_up_left:
        gates.judge(trainer.split.contenders(order.arm if order else None))
        if gates.control.holding and not report.held:
            _log.error("The model is clearly worse than version %d, which stays.", report.version)
        report.held = gates.control.holding
    is_ready = not report.warm_up_left and trainer.arms.control not in gates.withheld
    if order:
        report.last_promotion, report.promotion_error = order.id, ""
        try:
            if not is_ready:
                why = "is warming up" if report.warm_up_left else "is held by the gate"
                raise FreshrankError(f"no version can be published while the control {why}")
            trainer.split.promote(order.arm)
        except FreshrankError as error:
            report.promotion_error = str(error)
    for notice in trainer.decide_split(now_ms(), gates.withheld) if is_ready else ():
        announce(report.notices, notice)
    return is_ready


def may_be_interim(trainer: Trainer, complete_at: int) -> bool:
    """Whether the networks can wait, given the impressions learned by the last complete version."""
    behind = trainer.tally.learned.impressions - complete_at
    return 0 <= behind < MOST_BEHIND and learned_by(Part.RANKER, trainer.tally) >= YOUNG


def next_version(
    trainer: Trainer, gates: Gates, last: Lineup, *, whole: bool, interim: bool = False
) -> Version | None:
    """Give the model the next number and copy its rows. It is `interim` only if it can be.

    None if the control is held, and the workers would gain nothing for any other arm.
    """
    bundle, lineup = trainer.bundle, trainer.split.lineup()
    if gates.control.holding and lineup == last and not any(map(gates.passes, lineup.rankers())):
        return None
    whole |= gates.needs_snapshot
    if interim and not whole and lineup == last:
        rows, interim = gates.ship_interim(lineup.rankers())
    else:
        rows, interim = gates.ship(lineup.rankers(), whole=whole), False
    shared = _item_tables(trainer) if interim else _shared_tables(trainer)
    rows |= tables.snapshot(shared, tables.SHIPPED if whole else tables.CHANGED)
    tables.mark_shipped(shared, rows)
    if interim:
        rows |= _new_items_vectors(trainer, rows)
    else:
        for key in lineup.rankers():  # they are small, and a newcomer's must all be there
            rows |= tables.snapshot(_in_ledger(trainer.arms.moments(key)))
    bundle.version += 1
    base = None if whole else bundle.version - 1
    return Version(bundle.version, base, bundle.fingerprint, rows, lineup=lineup, interim=interim)


def whole_version(trainer: Trainer, gates: Gates) -> Version:
    """A snapshot of the version that was just made. Encode it before anything more is learned."""
    bundle, lineup = trainer.bundle, trainer.split.lineup()
    own = _shared_tables(trainer) | gates.served(lineup.rankers())
    for key in lineup.rankers():
        own |= _in_ledger(trainer.arms.moments(key))
    return Version(bundle.version, None, bundle.fingerprint, {}, lineup=lineup, tables=own)


def _shared_tables(trainer: Trainer) -> dict[str, tables.Table]:
    """What all arms serve with, and what else a trainer needs to go on with exact counts."""
    served = trainer.bundle.served_tables().items()
    shared = {name: table for name, table in served if not Part.RANKER.owns(name)}
    return shared | _in_ledger(trainer.ledger())


def _item_tables(trainer: Trainer) -> dict[str, tables.Table]:
    return tables.prefixed("items", trainer.bundle.items.tables())


def _new_items_vectors(trainer: Trainer, rows: tables.Snapshot) -> tables.Snapshot:
    """UniRec's vectors are by slot, so a new item must not wait with that of the slot's last."""
    if (table := trainer.bundle.served_tables().get("unirec.vectors")) is None:
        return {}
    slots = rows["items.names.rows"]
    slots = slots[table.dirty[slots] >= tables.CHANGED]
    table.dirty[slots] = tables.SHIPPED
    values = as_bytes(table.read(slots.astype(np.int64)))
    return {"unirec.vectors.rows": slots, "unirec.vectors.values": values}


def _in_ledger(own: dict[str, tables.Table]) -> dict[str, tables.Table]:
    return {LEDGER + name: table for name, table in own.items()}
