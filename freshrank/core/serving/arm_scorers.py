"""The scorers of arms other than the control: one that may fail, and one that ranks nothing."""

import logging
from collections.abc import Callable, Sequence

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

_log = logging.getLogger(__name__)


class ArmFailedError(Exception):
    """An arm's ranker has just failed. Ask again, and the control answers."""


class GuardedScorer(Scorer):
    """An arm's scorer, which has a `fault` from when its ranker raises, or gives a score that is
    not finite, on rows that the control can score."""

    def __init__(
        self,
        settings: Settings,
        bundle: ModelBundle,
        catalogue: Catalogue,
        control: Scorer,
        on_fault: Callable[[], None],
    ) -> None:
        super().__init__(settings, bundle, catalogue, control)
        self.fault = ""  # it goes to Kafka, so an error's own text stays in the log
        self._control, self._on_fault = control, on_fault

    def predict(self, batch: Batch, request: ListRequest = DEFAULT) -> Scores:
        self.check(request)  # a bad request is no fault of the ranker's
        try:
            scores = super().predict(batch, request)
        except Exception as error:
            self._control.predict(batch, request)  # which raises if the rows are to blame
            _log.exception("The ranker of the arm %s failed.", self.arm)
            raise self._failed(f"raises {type(error).__name__}") from error
        if not _are_finite(scores) and _are_finite(self._control.predict(batch, request)):
            _log.error("The ranker of the arm %s gave a score that is not finite.", self.arm)
            raise self._failed("gives scores that are not finite")
        return scores

    def _failed(self, fault: str) -> ArmFailedError:
        self.fault = fault
        self._on_fault()
        return ArmFailedError(self.arm)


def _are_finite(scores: Scores) -> bool:
    return bool(np.isfinite(scores.predicted).all() and np.isfinite(scores.score).all())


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
