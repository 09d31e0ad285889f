"""The model with no network."""

from collections.abc import Mapping

import numpy as np

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, length
from freshrank.kernels.tables import Table
from freshrank.models.base import Reasons, Scores
from freshrank.models.features.crosses import Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.linear.ftrl import Wide
from freshrank.models.linear.lift import Lift
from freshrank.models.linear.targets import TargetScaler
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.features import Batch, Operation, Schedule
from freshrank.schema.heads import Heads


class Ftrl:
    """The ranker `ftrl`: the wide part alone."""

    prescorer = None

    def __init__(
        self,
        options: WideOptions,
        heads: Heads,
        dislike_weight: float,
        declared: Declared = UNDECLARED,
    ) -> None:
        self._encoder = Encoder(options, declared, has_priors=False)
        self._scaler = TargetScaler(heads)
        self._wide = Wide(options, heads)
        self._lift = Lift(heads)
        self.logged_width = self._lift.logged_width
        self._dislike_weight = dislike_weight

    def predict(self, batch: Batch) -> Scores:
        logged = np.empty((length(batch), self.logged_width), np.float32)
        return self._score(*self._encoder.candidates(batch), logged)

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        return Reasons(batch, features, self._wide.parts(features), None, self._lift.parts(batch))

    def log_features(self, batch: Batch, logged: Array) -> Scores:
        return self._score(batch, self._encoder.shown(batch, Schedule.predicting(0)), logged)

    def rescore(self, batch: Batch, logged: Array) -> Scores:
        return self._score(batch, self._encoder.shown_before(batch), logged.copy())

    def learn(self, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
        targets, shown = self._scaler.walk(schedule), schedule.taking(Operation.PREDICT)
        logits = self._wide.walk(self._encoder.shown(batch, schedule), targets)
        logits, units = logits.take(shown, axis=0), targets.unit.take(shown, axis=0)
        self._lift.learn(batch, targets, logits, logged)
        return Scores.from_logits(logits, units, self._dislike_weight)

    def is_skimmed(self, logged: Array) -> Array:
        return np.zeros(len(logged), np.bool_)

    def spare_predictions(self) -> None:
        """It skims no rows."""

    def see_share(self, share: float) -> None:
        """It learns alike at any rate."""

    def flush(self) -> None:
        """Nothing waits here: each label is learned as it arrives."""

    def tables(self) -> Mapping[str, Table]:
        linear = self._wide.tables() | self._lift.tables()
        return self._encoder.tables() | self._scaler.tables() | linear

    def _score(self, batch: Batch, features: Features, logged: Array) -> Scores:
        targets = self._scaler.predicting(length(batch))
        logits = self._wide.walk(features, targets)
        self._lift.predict(batch, targets, logits, logged)
        return Scores.from_logits(logits, targets.unit, self._dislike_weight)
