"""Tables with a row for each head, stored so that kinds of feedback can be added and removed."""

import copy

from freshrank.kernels.tables import ArrayTable, Table
from freshrank.schema.heads import BUILT_IN, Heads


def by_kind(name: str, table: ArrayTable, heads: Heads) -> dict[str, Table]:
    """Views of the table: the built-in kinds' rows as `name`, and each other row under its own."""
    spans = {name: slice(len(BUILT_IN))}
    for row in range(len(BUILT_IN), len(heads)):
        spans[f"{name}.{heads[row].column}"] = slice(row, row + 1)
    views: dict[str, Table] = {}
    for own, span in spans.items():
        views[own] = view = copy.copy(table)
        view.values, view.dirty = table.values[span], table.dirty[span]
    return views
