"""From steps to a model's rows: which step shows which impression, and its gathered features."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from freshrank.core.training.open_impressions import Own, Shown, by_ranker
from freshrank.kernels.columns import Array, Columns, concat, gather, take
from freshrank.kernels.key_index import KeyIndex
from freshrank.schema.examples import Examples, Step, exposure_in
from freshrank.schema.features import Batch, Operation
from freshrank.state.items.catalogue import Catalogue

OPERATIONS = np.full(len(Step), -1, np.int8)  # by a step's kind
OPERATIONS[[Step.CLOSED, Step.CLOSED_EARLY, Step.FORGOTTEN]] = Operation.LEARN
OPERATIONS[Step.CORRECTED] = Operation.CORRECT
OPERATIONS[Step.SHOWN] = Operation.PREDICT
NO_ROW = -1


def paired(steps: Array) -> tuple[Array, Array, Array]:
    """The steps that first show, those that close, and for each of these the one that showed it."""
    operation = OPERATIONS.take(steps["kind"])
    shown, closed = (
        np.flatnonzero(operation == one) for one in (Operation.PREDICT, Operation.LEARN)
    )
    index = KeyIndex(len(shown))
    shown = shown[index.add(steps["serial"][shown]).firsts]
    matches = np.append(shown, NO_ROW)[index.pop(steps["serial"][closed])]
    matches[matches > closed] = NO_ROW
    return shown, closed, matches


def rows_of(
    steps: Array,
    examples: Examples,
    says: Array,
    older: list[tuple[Shown, Array]],
    catalogue: Catalogue,
    like: Shown,
) -> Shown:
    """A row for each of `steps`, which point into `examples`, and then the older ones.

    Views and logged features are most of the bytes, and move once.
    """

    def ending(fresh: Columns, column: Callable[[Shown], Columns]) -> Columns:
        return concat([fresh, *(take(column(part), rows) for part, rows in older)])

    item, position = steps["item"].copy(), steps["position"].astype(np.int64)
    older_views = [(part.batch.views, rows) for part, rows in older]
    batch = Batch(
        gather([(examples.views, steps["view_row"].astype(np.int64)), *older_views]),
        ending(item, lambda part: part.batch.item),
        ending(position, lambda part: part.batch.position),
        ending(catalogue.tokens(item), lambda part: part.batch.attributes),
        ending(exposure_in(steps), lambda part: part.batch.exposure),
        ending(take(examples.features, steps["features_row"]), lambda part: part.batch.features),
    )
    blank = np.zeros((1, like.logged.shape[1]), np.float32), np.zeros(len(steps), np.int64)
    others = like.others
    if others:
        heads = like.predicted.shape[1]
        fresh = {
            key: Own.of(batch, own.logged.shape[1], heads, len(steps))
            for key, own in cast(Any, others)._asdict().items()
        }
        others = ending(by_ranker(fresh), lambda part: part.others)
    return Shown(
        ending(steps["serial"].copy(), lambda part: part.serial),
        batch,
        gather([blank, *((part.logged, rows) for part, rows in older)]),
        ending(np.zeros((len(steps), like.predicted.shape[1])), lambda part: part.predicted),
        ending(says.astype(np.int8), lambda part: part.say),
        others,
    )
