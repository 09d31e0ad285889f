import numpy as np

from freshrank.schema.attribute_columns import AttributeColumns, Field, tokens_of_each
from freshrank.schema.events import tokens_of

VALUES = {
    "size": [0, -3, 2**24 + 1, None, 2**63 - 1, -(2**62)],
    "Author": ["zoë", None, "7"],
    "tags": [["a", 2], "a", None],
    "score": [0.5, 2, -1e40],
    "ad": [True, False],
    "unused": [None],
}
COLUMNS = AttributeColumns(
    [f"item-{row}" for row in range(12)],
    {name: Field(values, np.arange(12) % len(values)) for name, values in VALUES.items()},
)


def test_a_record_leaves_out_its_empty_cells():
    assert COLUMNS["item-1"] == {"size": -3, "tags": "a", "score": 2, "ad": False}


def test_tokens_made_by_column_are_those_made_record_by_record():
    tokens = tokens_of_each("item", COLUMNS)
    rows = [tokens.row(row).tolist() for row in range(len(COLUMNS))]
    assert rows == [tokens_of("item", record) for record in COLUMNS.values()]


def test_ids_without_any_column_have_no_tokens():
    assert tokens_of_each("user", AttributeColumns(["ann", "bob"], {})).sizes.tolist() == [0, 0]
