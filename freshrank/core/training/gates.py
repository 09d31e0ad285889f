"""A gate for each ranker that serves, so that a hold on one keeps no other from the workers."""

import logging
from collections.abc import Collection

from freshrank.core.training.arm_carry_over import served_rows
from freshrank.core.training.gate import Gate
from freshrank.core.training.stored import Stored
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables

# Any step of a network changes all of it, and the same few embeddings again and again.
_NETWORK = "model.network.", "model.embeddings.", "model.whitening."
_log = logging.getLogger(__name__)


class Gates:
    """Judges the rankers, and gives each one's rows for a version: its own or, while it is held,
    the last that passed. A shadow has no gate."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._arms = trainer.arms
        self.control = Gate(trainer.bundle.settings)
        self._gates = {self._arms.control: self.control}
        self._out_of_step: set[str] = set()  # whose dirty flags do not tell what the workers lack

    @property
    def withheld(self) -> list[str]:
        """The held rankers of which the workers have no good weights."""
        return [key for key, gate in self._gates.items() if gate.holding and not gate.has_copy]

    @property
    def needs_snapshot(self) -> bool:
        return any(self.passes(key) for key in self._out_of_step)

    def passes(self, key: str) -> bool:
        return key in self._gates and not self._gates[key].holding

    def resume(self, served: Stored) -> None:
        """Let the gates of the held arms know what is being served in their place."""
        if self.control.has_copy:
            self._out_of_step.add(self._arms.control)
        for key, ranker in self._trainer.roster.rankers.items():
            is_lacking = ranker.held and not ranker.failure and key not in self._out_of_step
            if is_lacking and (rows := served_rows(self._trainer, key, served)):
                with self._arms.guarding(key):
                    self._gate(key).serve(rows, whole=True)
                    self._gate(key).holding = True
                    self._out_of_step.add(key)

    def release(self) -> None:
        for gate in self._gates.values():
            gate.holding = False

    def judge(self, contenders: Collection[str]) -> None:
        """Judge those rankers and the control's, and let go of the others' gates."""
        arms, recent, keys = self._arms, self._trainer.recent, {self._arms.control, *contenders}
        self._keep(keys)
        for key in sorted(keys.intersection(arms.working())):
            with arms.guarding(key):
                gate, own = self._gate(key), recent._replace(shown=recent.shown.seen_by(key))
                gate.judge(arms.models[key], own)
        self.control.holding |= arms.has_failed(arms.control)
        for key, ranker in self._trainer.roster.rankers.items():
            is_held = key in self._gates and not self.passes(key) and not ranker.failure
            if is_held and not ranker.held:
                _log.error("The gate holds arm %s.", " and ".join(arms.roster.names_of(key)))
            ranker.held = is_held

    def ship(self, rankers: Collection[str], *, whole: bool) -> tables.Snapshot:
        """The rows of those rankers and the control's. A newcomer's come whole."""
        keys = {self._arms.control, *rankers}
        rows: tables.Snapshot = {}
        self._keep(keys | set(self.withheld))
        for key in keys:
            gate = self._gates[key]
            if not gate.holding:
                is_whole = whole or not gate.has_copy
                rows |= self._take(key, self._served_tables(key), whole=is_whole)
                self._out_of_step.discard(key)
            elif whole:
                rows |= tables.snapshot(self._copy(key))
        return rows

    def ship_interim(self, rankers: Collection[str]) -> tuple[tables.Snapshot, bool]:
        """As `ship` for a delta, but without the networks if every ranker passes with its last one.

        Also say whether any network, UniRec's included, is to wait.
        """
        keys, waits = {self._arms.control, *rankers}, self._trainer.bundle.unirec is not None
        rows: tables.Snapshot = {}
        gates = self._gates
        if not all(self.passes(k) and gates[k].has_copy and gates[k].can_trail for k in keys):
            return self.ship(rankers, whole=False), False
        for key in keys:
            own = self._served_tables(key)
            network = tuple(self._arms.prefix(key) + name for name in _NETWORK)
            others = {name: table for name, table in own.items() if not name.startswith(network)}
            rows |= self._take(key, others, whole=False)
            waits |= len(others) < len(own)
        return rows, waits

    def served(self, rankers: Collection[str]) -> dict[str, tables.Table]:
        """All that the workers have of those rankers and the control's."""
        keys = self._arms.control, *rankers
        return {name: table for key in keys for name, table in self._copy(key).items()}

    def _served_tables(self, key: str) -> dict[str, tables.Table]:
        return {name: table for name, table in self._arms.tables_of(key).items() if table.served}

    def _take(self, key: str, own: dict[str, tables.Table], *, whole: bool) -> tables.Snapshot:
        """Copy the rows that the workers lack, and give them to the gate's copy too."""
        rows = tables.snapshot(own, tables.SHIPPED if whole else tables.CHANGED)
        tables.mark_shipped(own, rows)
        self._gates[key].serve(_within(rows, self._arms.prefix(key)), whole=whole)
        return rows

    def _copy(self, key: str) -> dict[str, tables.Table]:
        prefix = self._arms.prefix(key)
        return {prefix + name: table for name, table in self._gates[key].copy().items()}

    def _gate(self, key: str) -> Gate:
        if key not in self._gates:
            self._gates[key] = Gate(self._arms.settings[key])
        return self._gates[key]

    def _keep(self, keys: set[str]) -> None:
        self._gates = {key: gate for key, gate in self._gates.items() if key in keys}
        self._out_of_step &= keys


def _within(rows: tables.Snapshot, prefix: str) -> tables.Snapshot:
    return {name.removeprefix(prefix): raw for name, raw in rows.items() if name.startswith(prefix)}
