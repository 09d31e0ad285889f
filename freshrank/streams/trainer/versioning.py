"""What goes into each model version, once the gates have let it through."""

import logging

from freshrank.core.fingerprint import Part
from freshrank.core.lineup import Lineup
from freshrank.core.training import carry_over
from freshrank.core.training.gates import Gates
from freshrank.core.training.item_staleness import ItemSketches
from freshrank.core.training.staleness import Detail
from freshrank.core.training.stored import learned_by
from freshrank.core.training.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.streams.topics.control import Promotion
from freshrank.streams.topics.reports import announce, now_ms
from freshrank.streams.topics.trainer_report import TrainerReport
from freshrank.streams.topics.versions import Version

LEDGER = "ledger."  # begins the names of the tables that only a later trainer needs
YOUNG = 10_000  # impressions, before which a model changes too fast for anything to wait
MOST_BEHIND = 16_384  # impressions that the workers' networks may lack
MOST_WAITS = 6  # complete versions, of which the last brings the networks however quiet the feed
DELTAS_PER_SNAPSHOT = 6  # in bytes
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


class VersionMaker:
    """Copies the rows of each version, and decides how much of what has changed they include."""

    def __init__(self, trainer: Trainer, gates: Gates) -> None:
        self._trainer, self._gates = trainer, gates
        self._sketches = ItemSketches()
        self._networks_at = 0  # impressions learned when the networks were last sent
        self._waits = 0

    def next(self, last: Lineup, *, whole: bool, interim: bool = False) -> Version | None:
        """Give the model the next number and copy its rows. It is `interim` only if it can be.

        None if the control is held, and the workers would gain nothing for any other arm.
        """
        trainer, gates = self._trainer, self._gates
        bundle, lineup = trainer.bundle, trainer.split.lineup()
        if (
            gates.control.holding
            and lineup == last
            and not any(map(gates.passes, lineup.rankers()))
        ):
            return None
        whole |= gates.needs_snapshot
        self._waits += not interim
        detail = self._detail(lineup, is_new=whole or lineup != last, interim=interim)
        rows = gates.ship(lineup.rankers(), detail, whole=whole)
        rows |= self._sketches.take(self._shared_tables(), detail, whole=whole)
        if detail >= Detail.WITH_NETWORKS:
            self._waits, self._networks_at = 0, trainer.tally.learned.impressions
            rows |= tables.snapshot(self._moments(lineup))  # a newcomer's must all be there
        bundle.version += 1
        base, interim = None if whole else bundle.version - 1, detail == Detail.INTERIM
        return Version(
            bundle.version, base, bundle.fingerprint, rows, lineup=lineup, interim=interim
        )

    def whole(self) -> Version:
        """A snapshot of the version that was just made. Encode it before more is learned."""
        bundle, lineup = self._trainer.bundle, self._trainer.split.lineup()
        own = self._shared_tables() | self._gates.served(lineup.rankers()) | self._moments(lineup)
        return Version(bundle.version, None, bundle.fingerprint, {}, lineup=lineup, tables=own)

    def _detail(self, lineup: Lineup, *, is_new: bool, interim: bool) -> Detail:
        tally, records = self._trainer.tally, self._trainer.roster.rankers
        of_arms = (records[key].learned for key in lineup.rankers())
        learned = min([learned_by(Part.RANKER, tally), *of_arms])  # by the youngest that serves
        if learned < YOUNG or not (is_new or self._gates.can_trail(lineup.rankers())):
            return Detail.EXACT
        behind = tally.learned.impressions - self._networks_at
        if is_new or self._waits >= MOST_WAITS or not 0 <= behind < min(MOST_BEHIND, learned / 2):
            return Detail.WITH_NETWORKS
        return Detail.INTERIM if interim else Detail.COMPLETE

    def _shared_tables(self) -> dict[str, tables.Table]:
        """What all arms serve with, and what else a trainer needs to go on with exact counts."""
        served = self._trainer.bundle.served_tables().items()
        shared = {name: table for name, table in served if not Part.RANKER.owns(name)}
        return shared | _in_ledger(self._trainer.ledger())

    def _moments(self, lineup: Lineup) -> dict[str, tables.Table]:
        own = (self._trainer.arms.moments(key).items() for key in lineup.rankers())
        return _in_ledger({name: table for one in own for name, table in one})


def _in_ledger(own: dict[str, tables.Table]) -> dict[str, tables.Table]:
    return {LEDGER + name: table for name, table in own.items()}
