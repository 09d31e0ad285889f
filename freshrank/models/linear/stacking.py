"""A last, small logistic regression for each declared kind, over what its counters log.

A network weighs the counts and the Bayesian model's parts for clicks and dislikes, but its inputs
leave out the declared kinds. This does that job for them: it adds to the logit that all the other
parts gave, and those never see it.
"""

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import DroppedUpdates, Table
from freshrank.models.features.counters import LoggedLayout
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.blocks import Block
from freshrank.models.linear.kalman import Prior, Regression
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation

_LAYOUT = LoggedLayout(1)
_INPUTS = _LAYOUT.line(bayesian_lr.INPUT_LINES)
# A kind's logged features are its counters', then the others' logit less the baseline.
_SHOWN_LOGIT = _LAYOUT.width
WIDTH = _SHOWN_LOGIT + 1

_PRIOR = Prior(variance=0.01, drift=1e-7)


class Stacker:
    """The regression of one declared kind."""

    def __init__(self, block: Block, first_column: int, dropped: DroppedUpdates) -> None:
        self._block, self._first_column = block, first_column
        self._regression = Regression(_INPUTS, block.columns[0], _PRIOR, dropped)

    def walk(self, targets: Targets, logits: Array, logged: Array) -> None:
        """Add to `logits`, which has a row for each PREDICT step, and learn the labels."""
        column, own = self._block.columns[0], logged[:, self._first_column :]
        shown = targets.schedule.taking(Operation.PREDICT)
        rows = targets.schedule.row[shown]
        own[rows, _SHOWN_LOGIT] = logits[:, column] - targets.baseline[shown, column]
        logits[:, column] += self._regression.walk(
            targets, own[targets.schedule.row, :_INPUTS], own[targets.schedule.row, _SHOWN_LOGIT]
        )

    def tables(self) -> dict[str, Table]:
        name, own = self._block.table, self._regression
        return {name("stack_weights"): own.weights, name("stack_covariance"): own.learned}
