"""Who is compared with the chosen model."""

from typing import Protocol, get_args

import numpy as np

from freshrank.config import Settings
from freshrank.config.models import ModelName
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import Array
from freshrank.models.base import Scores
from freshrank.replay.comparison.baselines import Popularity, RiverFtrl
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.catalogue import Catalogue

POPULARITY, RIVER, FROZEN = "popularity", "river-ftrl", "frozen"


class Contender(Protocol):
    def learn(self, examples: Examples) -> Array:
        """Walk the steps in order; return [impressions, heads] probabilities, each as shown."""


def rivals(
    settings: Settings, catalogue: Catalogue, heads: int, first_half: int
) -> dict[str, Contender]:
    """Everyone but the chosen model, which the replay itself trains."""
    settings = settings.model_copy(update={"learned_retrieval": False})
    others = [name for name in get_args(ModelName) if name != settings.model]
    return {
        **{name: Live(settings.model_copy(update={"model": name}), catalogue) for name in others},
        RIVER: RiverFtrl(heads, catalogue),
        POPULARITY: Popularity(heads),
        FROZEN: Frozen(settings, catalogue, first_half),
    }


def by_head(scores: Scores) -> Array:
    return np.column_stack([scores.p_click, scores.p_dislike])


class Live:
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self._trainer = Trainer(settings, catalogue)

    def learn(self, examples: Examples) -> Array:
        return by_head(self._trainer.learn(examples).scores)


class Frozen:
    """Learns until `live_rows` impressions have been shown, and from the next one on only predicts.

    It is trained apart from the live model, as a snapshot would cut that one's minibatch short.
    """

    def __init__(self, settings: Settings, catalogue: Catalogue, live_rows: int) -> None:
        self._trainer = Trainer(settings, catalogue)
        self._live_rows = live_rows
        self._shown = 0

    def learn(self, examples: Examples) -> Array:
        is_shown = examples.steps["kind"] == Step.SHOWN
        shown_so_far = self._shown + is_shown.cumsum()
        self._shown += int(is_shown.sum())
        steps = examples.steps[is_shown | (shown_so_far <= self._live_rows)]
        predictions = self._trainer.learn(examples._replace(steps=steps))
        # No label will come for these, and the trainer would keep them for ever.
        self._trainer.open.pop(predictions.serial[shown_so_far[is_shown] > self._live_rows])
        return by_head(predictions.scores)
