"""The vectors of users, items and attributes, in one table, and how they are read."""

import math

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, routine, spliced
from freshrank.schema.tokens import mix

# A user's vector begins (1, bias) and an item's (bias, 1), so that their product has both biases.
SIZE = 16
USER, ITEM = SIDES = range(2)
BIASES = len(SIDES)
WAYS = 4  # rows in a bucket
MOST_ATTRIBUTES = 8  # of a user or an item, whose vectors make its prior

ROW = np.dtype(
    [
        ("key", "<i8"),  # an item's, `~` a user's, or an attribute's hash
        ("since_s", "<u4"),  # when it was first shown
        ("labels", "<i4"),  # how many it had when it was last fitted
        ("vector", "<f4", (SIZE,)),  # as of then
        ("own", "<f4", (SIZE,)),  # the same, less its attributes' vectors
    ]
)

_LATELY_S = 300.0
_FADED_S = 4 * _LATELY_S
_SHORT = 0.05  # the squared length below which a vector has no direction yet


@inlined
def bucket_of(rows: Array, key: int) -> int:
    """The first of the rows that may hold this key."""
    return int(np.uint64(key) % np.uint64(len(rows) // WAYS)) * WAYS


@routine
def find(rows: Array, key: int) -> int:
    """The key's row, or -1."""
    first = bucket_of(rows, key)
    for row in range(first, first + WAYS):
        if rows[row].key == key:
            return row
    return -1


@inlined
def attribute_key(token: int) -> int:
    return mix(token, 1)


@inlined
def centre_key(key: int) -> int:
    """Of the row that centres the priors of all users, or of all items."""
    return mix(int(key < 0), 2)


@spliced  # as no routine may return a slice
def attributes_of(tokens: Ragged, row: int) -> Array:
    """The first few of a row's tokens, without its words and vectors."""
    first = last = tokens.starts[row]
    while last < min(tokens.starts[row + 1], first + MOST_ATTRIBUTES) and tokens.values[last] >= 0:
        last += 1
    return tokens.values[first:last]


@routine
def write_prior(rows: Array, key: int, attributes: Array, out: Array) -> None:
    """The sum of the vectors of a user's or an item's attributes, less the usual such sum."""
    for i in range(SIZE):
        out[i] = 0
    for at in range(len(attributes) + 1 if len(attributes) else 0):
        row = find(rows, attribute_key(attributes[at]) if at < len(attributes) else centre_key(key))
        if row >= 0:
            for i in range(SIZE):
                out[i] += rows[row].own[i]


@routine
def write_vector(rows: Array, key: int, attributes: Array, out: Array) -> int:
    """A user's or an item's vector, with the attributes that it has now. Return its row, or -1."""
    write_prior(rows, key, attributes, out)
    row = find(rows, key)
    if row >= 0:
        for i in range(SIZE):
            out[i] += rows[row].own[i]
    return row


@routine
def write_lately(rows: Array, items: Array, ages_s: Array, out: Array) -> None:
    """The sum of the directions of a sequence's items from the last few minutes."""
    for i in range(SIZE):
        out[i] = 0
    for at in range(len(items)):
        if not items[at] or ages_s[at] > _FADED_S:
            break
        row = find(rows, items[at])
        if row >= 0:
            vector = rows[row].vector
            weight = math.exp(-ages_s[at] / _LATELY_S) / length_of(vector)
            for i in range(BIASES, SIZE):
                out[i] += weight * vector[i]


@inlined
def product(left: Array, right: Array) -> float:
    """Without the biases."""
    total = 0.0
    for i in range(BIASES, SIZE):
        total += left[i] * right[i]
    return total


@inlined
def length_of(vector: Array) -> float:
    return math.sqrt(product(vector, vector) + _SHORT)


@inlined
def age_of(rows: Array, row: int, now_s: int) -> float:
    """The log of an item's hours since it was first shown, plus one."""
    return math.log(1 + max(now_s - float(rows[row].since_s), 0) / 3600) if row >= 0 else 0.0
