"""A gate for each ranker that serves, so that a hold on one keeps no other from the workers."""

import logging
from collections.abc import Collection

import numpy as np

from freshrank.core.training.arm_carry_over import served_rows
from freshrank.core.training.gate import Gate
from freshrank.core.training.staleness import ROW_BITS, Detail, stale_rows, staleness_of
from freshrank.core.training.stored import Stored
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.models.protocol import served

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

    def resume(self, published: Stored) -> None:
        """Let the gates of the held arms know what is being served in their place."""
        if self.control.has_copy:
            self._out_of_step.add(self._arms.control)
        for key, ranker in self._trainer.roster.rankers.items():
            is_lacking = ranker.held and not ranker.failure and key not in self._out_of_step
            if is_lacking and (rows := served_rows(self._trainer, key, published)):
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

    def can_trail(self, rankers: Collection[str]) -> bool:
        """Whether the workers' copies do well, of all of those rankers that are not held."""
        gates = (self._gates[key] for key in {self._arms.control, *rankers})
        return all(gate.holding or gate.can_trail for gate in gates)

    def ship(self, rankers: Collection[str], detail: Detail, *, whole: bool) -> tables.Snapshot:
        """The rows of those rankers and the control's. A newcomer's come whole."""
        keys = {self._arms.control, *rankers}
        rows: tables.Snapshot = {}
        self._keep(keys | set(self.withheld))
        for key in keys:
            gate = self._gates[key]
            if not gate.holding:
                rows |= self._take(key, detail, whole=whole or not gate.has_copy)
                self._out_of_step.discard(key)
            elif whole:
                rows |= tables.snapshot(self._copy(key))
        return rows

    def served(self, rankers: Collection[str]) -> dict[str, tables.Table]:
        """All that the workers have of those rankers and the control's."""
        keys = self._arms.control, *rankers
        return {name: table for key in keys for name, table in self._copy(key).items()}

    def _take(self, key: str, detail: Detail, *, whole: bool) -> tables.Snapshot:
        """Copy the rows that the workers need, and give them to the gate's copy too."""
        gate, own, copy = self._gates[key], served(self._arms.tables_of(key)), self._copy(key)
        taken: tables.Snapshot = {}
        if whole:
            gate.serve({}, whole=True)
        rules = {name: staleness_of(name, own) for name in own if detail < Detail.EXACT}
        for name, table in own.items():
            if not whole and detail.leaves_out(name):
                continue
            rows = np.flatnonzero(table.dirty >= (tables.SHIPPED if whole else tables.CHANGED))
            table.dirty[rows] = tables.SHIPPED
            if rule := rules.get(name):
                rows = stale_rows(rule, table, copy[name], rows)
            taken[f"{name}.rows"] = rows.astype(np.int32)
            taken[f"{name}.values"] = detail.values_of(
                name, table, rows, ROW_BITS if rule else None
            )
        gate.serve(_within(taken, self._arms.prefix(key)), whole=False)
        return taken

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
