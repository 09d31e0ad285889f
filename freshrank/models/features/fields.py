"""A row's categorical fields, as bags of embedding rows."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, routine
from freshrank.models.nn.embeddings import row_of
from freshrank.schema.features import Batch

FIELDS = 5  # user, item, the item's attributes, context and profile
SEQUENCES = 3  # clicks, dislikes and unclicks


def field_bags(batch: Batch, rows: Array, table_rows: int, read: Array) -> Ragged:
    """Row after row: a bag for each of the FIELDS, then one for the ids of each sequence,
    which is empty unless it is `read`."""
    views = batch.views
    tokens = batch.attributes, views.context, views.profile
    bags = _bags(views.facts, batch.item, tokens, views.history, read, rows, table_rows)
    return Ragged(*bags)


@kernel
def _bags(
    facts: Array,
    items: Array,
    tokens: tuple[Ragged, ...],
    history: Array,
    read: Array,
    rows: Array,
    table_rows: int,
) -> tuple[Array, Array]:
    sequences = len(read)
    most = len(rows) * (2 + sequences * history.shape[2])
    for field in tokens:
        for row in rows:
            most += field.starts[row + 1] - field.starts[row]
    starts = np.zeros(len(rows) * (FIELDS + sequences) + 1, np.int64)
    values, bag = np.empty(most, np.int64), 0
    for row in rows:
        for key in (~facts[row].user, items[row]):  # user "7" and item "7" must not share a row
            values[starts[bag]] = row_of(key, table_rows)
            starts[bag + 1] = starts[bag] + (key != 0)
            bag += 1
        for field in tokens:
            keys = field.values[field.starts[row] : field.starts[row + 1]]
            bag = _add_bag(starts, values, bag, keys, table_rows)
        for kind in range(sequences):
            keys = history[row, kind, : history.shape[2] if read[kind] else 0]
            bag = _add_bag(starts, values, bag, keys, table_rows)
    return starts, values[: starts[-1]]


@routine
def _add_bag(starts: Array, values: Array, bag: int, keys: Array, table_rows: int) -> int:
    at = starts[bag]
    for i in range(len(keys)):
        if keys[i] > 0:  # words and vectors reach a network through the linear models
            values[at] = row_of(keys[i], table_rows)
            at += 1
    starts[bag + 1] = at
    return bag + 1
