"""A worker's copies of the arms that the published versions name."""

import logging
from typing import NamedTuple

from freshrank.config import Settings
from freshrank.config.arms import Arm
from freshrank.core.bundle import ModelBundle
from freshrank.core.fingerprint import Fingerprint, Part, differences, fingerprint_of, settings_for
from freshrank.core.lineup import Lineup, ServedArm, prefix_of
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.models.protocol import Model, served
from freshrank.models.registry import build_model, ranker_layout
from freshrank.schema.assignment import Assignment
from freshrank.schema.features import Batch

_log = logging.getLogger(__name__)


class ArmsUpdate(NamedTuple):
    """The arms of one version, built and ready for its rows."""

    assignment: Assignment
    bundles: dict[str, ModelBundle]
    rankers: dict[str, Model]
    new: set[str]  # the rankers that have yet to be given any rows

    def load(self, bundle: ModelBundle, rows: tables.Snapshot, *, whole: bool) -> None:
        for key, model in self.rankers.items():
            own = tables.prefixed(f"{prefix_of(key)}model", served(model.tables()))
            tables.load(own, rows, whole=whole or key in self.new)
        bundle.assignment, bundle.arms = self.assignment, self.bundles


class ReplicaArms:
    """Builds each arm when a version first names it. One that cannot be built is left out, so that
    the control serves its users."""

    def __init__(self, local: Settings, bundle: ModelBundle) -> None:
        self._local = local
        self._bundle = bundle
        self._arms: dict[str, tuple[ServedArm, ModelBundle | None]] = {}
        self._rankers: dict[str, tuple[Fingerprint, Model | None]] = {}

    def prepare(self, lineup: Lineup) -> ArmsUpdate:
        """Call it for every version, in order. Nothing that is being served changes."""
        named = {arm.ranker: arm for arm in lineup.arms.values() if arm.ranker}
        self._rankers = {
            key: own
            for key, own in self._rankers.items()
            if key in named and own[0] == named[key].fingerprint
        }
        new = named.keys() - self._rankers.keys()
        for key in new:
            self._rankers[key] = named[key].fingerprint, self._ranker(named[key])
        kept = {name: own for name, own in self._arms.items() if lineup.arms.get(name) == own[0]}
        self._arms = {
            name: kept.get(name) or (arm, self._arm(name, arm)) for name, arm in lineup.arms.items()
        }
        bundles = {name: own for name, (_, own) in self._arms.items() if own}
        rankers = {key: model for key, (_, model) in self._rankers.items() if model}
        return ArmsUpdate(lineup.assignment, bundles, rankers, new)

    def _ranker(self, arm: ServedArm) -> Model | None:
        """Whatever else the arm changes, since a ranker cannot be given its rows later."""
        published, settings = arm.fingerprint, settings_for(arm.fingerprint, self._local)
        weight = arm.changes.get("dislike_weight", settings.dislike_weight)
        settings = settings.model_copy(update={"dislike_weight": weight})
        try:
            own = fingerprint_of(settings, ranker_layout(settings))
            if differences(Part.RANKER, published, own):
                raise FreshrankError(
                    "this worker's settings lack it, or have another edition of it"
                )
            model = build_model(settings, "cpu")
            tables.touch(model.tables())
            model.predict(Batch.blank(1, settings.history))  # so that no request waits for kernels
        except Exception as error:  # a team's own class may raise anything
            _log.error("The ranker %s cannot be served: %s", published["model"], error)
            return None
        return model

    def _arm(self, name: str, arm: ServedArm) -> ModelBundle | None:
        local, changes = self._local, dict(arm.changes)
        model = self._rankers[arm.ranker][1] if arm.ranker else self._bundle.model
        if surfaces := changes.get("surfaces"):
            changes["surfaces"] = {x: own for x, own in surfaces.items() if x in local.surfaces}
        try:
            changed = local.model_copy(update={"arms": {name: Arm(**changes)}}).of_arm(name)
        except ValueError as error:
            _log.error("Arm %s does not fit this worker's settings: %s", name, error)
            return None
        settings = settings_for(arm.fingerprint, changed.model_copy(update={"arms": local.arms}))
        return self._bundle.with_ranker(settings, model) if model else None
