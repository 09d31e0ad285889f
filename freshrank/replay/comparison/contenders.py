"""Who is compared with the chosen model."""

from typing import Protocol, get_args

from freshrank.config import Settings
from freshrank.config.models import ModelName
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import Array
from freshrank.replay.comparison.baselines import Popularity, RiverFtrl
from freshrank.schema.examples import Examples, Step
from freshrank.state.items.catalogue import Catalogue

POPULARITY, RIVER, FROZEN = "popularity", "river-ftrl", "frozen"


class Contender(Protocol):
    """A learner that is compared on some of the heads, which it was told by their columns."""

    def learn(self, examples: Examples) -> Array:
        """Walk the steps in order; return [impressions, columns] predictions, each as shown."""


def rivals(
    settings: Settings, catalogue: Catalogue, columns: list[int], first_half: int
) -> dict[str, Contender]:
    """Everyone but the chosen model, which the replay itself trains."""
    settings = settings.model_copy(update={"learned_retrieval": False})
    others = [name for name in get_args(ModelName) if name != settings.model]
    return {
        **{
            name: Live(settings.model_copy(update={"model": name}), catalogue, columns)
            for name in others
        },
        RIVER: RiverFtrl(settings.heads, columns, catalogue),
        POPULARITY: Popularity(settings.heads, columns),
        FROZEN: Frozen(settings, catalogue, columns, first_half),
    }


class Live:
    """Another of freshrank's rankers."""

    def __init__(self, settings: Settings, catalogue: Catalogue, columns: list[int]) -> None:
        self._trainer, self._columns = Trainer(settings, catalogue), columns

    def learn(self, examples: Examples) -> Array:
        return self._trainer.learn(examples).scores.predicted[:, self._columns]


class Frozen:
    """The chosen model, which learns until `live_rows` impressions and then only predicts.

    It is trained apart from the live model, as a snapshot would cut that one's minibatch short.
    """

    def __init__(
        self, settings: Settings, catalogue: Catalogue, columns: list[int], live_rows: int
    ) -> None:
        self._trainer, self._columns = Trainer(settings, catalogue), columns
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
        return predictions.scores.predicted[:, self._columns]
