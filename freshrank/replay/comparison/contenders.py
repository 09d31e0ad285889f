"""Who is compared with the chosen model."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol, get_args

from freshrank.config import Settings
from freshrank.config.models import ModelName
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.slate_scoring import SlateScorer
from freshrank.replay.comparison.baselines import Popularity, Predicted, RiverFtrl
from freshrank.schema.examples import Examples
from freshrank.state.items.catalogue import Catalogue

POPULARITY, RIVER, BASELINE = "popularity", "river-ftrl", "baseline"
FROZEN, NIGHTLY = "frozen", "nightly"  # copies of the chosen model
BLIND = BASELINE, POPULARITY  # to the position in which a row was shown
RIVALS = *get_args(ModelName), RIVER, POPULARITY, FROZEN, NIGHTLY


class Contender(Protocol):
    """A learner that is compared on some of the heads, which it was told by their columns."""

    def learn(self, examples: Examples) -> Predicted:
        """Walk the steps in order, and predict each impression from those before it."""


def rivals(
    settings: Settings, catalogue: Catalogue, columns: list[int], names: Collection[str] = RIVALS
) -> dict[str, Contender]:
    """Those of `names` who learn by themselves. The replay itself trains the chosen model."""
    builders: dict[str, Callable[[], Contender]] = {
        name: partial(Live, ranker_alone(settings, name), catalogue, columns)
        for name in get_args(ModelName)
        if name != settings.model
    }
    builders[RIVER] = partial(RiverFtrl, settings.heads, columns, catalogue)
    builders[POPULARITY] = partial(Popularity, settings.heads, columns)
    return {name: build() for name, build in builders.items() if name in names}


def ranker_alone(settings: Settings, model: str) -> Settings:
    """For a trainer of that model, with no retrieval and no arms."""
    return settings.model_copy(update={"model": model, "learned_retrieval": False, "arms": {}})


class Live:
    """Another of freshrank's rankers."""

    def __init__(self, settings: Settings, catalogue: Catalogue, columns: list[int]) -> None:
        self.trainer, self._columns = Trainer(settings, catalogue, predicts_all=True), columns
        self.trainer.teach = self.scorer = SlateScorer(len(settings.heads))

    def learn(self, examples: Examples) -> Predicted:
        logged = self.trainer.learn(examples).scores.predicted
        return Predicted(logged[:, self._columns], self.scorer.ranked[:, self._columns])
