"""The scorers of arms other than the control: one that may fail, and one that ranks nothing."""

import logging
from collections.abc import Sequence

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.list_request import DEFAULT, ListRequest
from freshrank.core.serving.scorer import CandidateSet, Scorer
from freshrank.messages import Ranking
from freshrank.models.base import Scores
from freshrank.schema.features import Batch
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_FIRST_WAIT, _LONGEST_WAIT = 8, 1024  # model versions, before a ranker that failed is tried again

_log = logging.getLogger(__name__)


class ArmFailedError(Exception):
    """An arm's ranker has just failed. Ask again, and the control answers."""


class GuardedScorer(Scorer):
    """An arm's scorer, which notices when its ranker raises or gives a score that is not finite.

    It then has a `fault` until later weights can score the very rows on which it failed. Each try
    waits twice as long as the last, since a recovery moves all of the arm's users.
    """

    def __init__(
        self, settings: Settings, bundle: ModelBundle, catalogue: Catalogue, control: Scorer
    ) -> None:
        super().__init__(settings, bundle, catalogue, control)
        self.fault = ""  # it goes to Kafka, so an error's own text stays in the log
        self._failed_on: Batch | None = None
        self._wait, self._try_at = _FIRST_WAIT, 0

    def predict(self, batch: Batch, request: ListRequest = DEFAULT) -> Scores:
        self.check(request)  # a bad request is no fault of the ranker's
        try:
            scores = super().predict(batch, request)
        except Exception as error:
            _log.exception("The ranker of the arm %s failed.", self.arm)
            raise self._failure(f"raises {type(error).__name__}", batch) from error
        if not (np.isfinite(scores.predicted).all() and np.isfinite(scores.score).all()):
            _log.error("The ranker of the arm %s gave a score that is not finite.", self.arm)
            raise self._failure("gives scores that are not finite", batch)
        return scores

    def try_again(self) -> None:
        if self._failed_on is None or self._bundle.version < self._try_at:
            return
        try:
            self.predict(self._failed_on)
        except ArmFailedError:
            return
        self.fault, self._failed_on = "", None
        _log.info("The ranker of the arm %s works again, and takes its users back.", self.arm)

    def _failure(self, fault: str, batch: Batch) -> ArmFailedError:
        self.fault, self._failed_on = fault, batch
        self._try_at = self._bundle.version + self._wait
        self._wait = min(2 * self._wait, _LONGEST_WAIT)
        return ArmFailedError(self.arm)


class ExternalScorer(Scorer):
    """For users whom the team's own system serves. Each gets a marker that says so, not a list."""

    is_external = True

    def gather(
        self, serving: ServingFeatures, users: Sequence[str], request: ListRequest = DEFAULT
    ) -> CandidateSet:
        nothing = np.zeros((len(users), 0), np.int64)
        return CandidateSet(serving, nothing, nothing)

    def order(
        self, users: Sequence[str], gathered: CandidateSet, request: ListRequest = DEFAULT
    ) -> list[Ranking]:
        return [
            Ranking(user, [], self._bundle.version, as_of, self.arm, external=True)
            for user, as_of in zip(users, gathered.serving.as_of.tolist(), strict=True)
        ]
