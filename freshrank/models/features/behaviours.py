"""The sequences of a minibatch, with each distinct history and each distinct item held once."""

from typing import Generic, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, routine
from freshrank.models.nn.embeddings import row_of
from freshrank.models.nn.tensors import Column
from freshrank.schema.tokens import mix


class Sequences(NamedTuple, Generic[Column]):
    """An item is named by the number of its bag. Padding has any valid name."""

    target: Column  # each row's item
    owner: Column  # and its history. A run of rows that have the same history shares it.
    item: Column  # [sequence, histories, length]
    age: Column  # the same shape, on a log scale
    length: Column  # [sequence, histories]


def number_items(
    history: Array, ages_s: Array, rows: Array, read: Array
) -> tuple[Array, Sequences[Array]]:
    """The distinct items of those rows' histories, and sequences that count from the first.

    The targets follow them. A sequence that is not `read` is empty.
    """
    owner, first_rows = _owners(history, ages_s, rows)
    items, numbers, ages_s, lengths = _number(history, ages_s, first_rows, read)
    targets = np.arange(len(items), len(items) + len(rows))
    return items, Sequences(targets, owner, numbers, np.log(1 + ages_s) / 5 - 1, lengths)


@kernel
def with_item_bags(bags: Ragged, items: Array, traits: Array, table_rows: int) -> tuple[Array, ...]:
    """Those bags, then one for each item: its id and its traits."""
    count, at = len(bags.starts), len(bags.values)
    starts = np.empty(count + len(items), np.int64)
    values = np.empty(at + len(items) + traits.size, np.int64)
    for i in range(count):
        starts[i] = bags.starts[i]
    for i in range(at):
        values[i] = bags.values[i]
    for i, item in enumerate(items):
        values[at] = row_of(item, table_rows)
        at += item != 0
        for j in range(traits.shape[1]):
            values[at] = traits[i, j]
            at += traits[i, j] != 0
        starts[count + i] = at
    return starts, values[:at]


@kernel
def _owners(history: Array, ages_s: Array, rows: Array) -> tuple[Array, Array]:
    """Number the runs of rows with one history. Also return the first row of each run."""
    owner, first_rows, runs = np.empty_like(rows), np.empty_like(rows), 0
    for i, row in enumerate(rows):
        if not i or not _same_history(history, ages_s, row, rows[i - 1]):
            first_rows[runs] = row
            runs += 1
        owner[i] = runs - 1
    return owner, first_rows[:runs]


@routine
def _same_history(history: Array, ages_s: Array, a: int, b: int) -> bool:
    for kind in range(history.shape[1]):
        for at in range(history.shape[2]):
            if history[a, kind, at] != history[b, kind, at]:
                return False
            if ages_s[a, kind, at] != ages_s[b, kind, at]:
                return False
    return True


@kernel
def _number(history: Array, ages_s: Array, rows: Array, read: Array) -> tuple[Array, ...]:
    _, kinds, longest = history.shape
    numbers = np.zeros((kinds, len(rows), longest), np.int32)
    ages = np.zeros((kinds, len(rows), longest), np.float32)
    lengths = np.zeros((kinds, len(rows)), np.int64)
    slots = 1
    while slots < 2 * numbers.size:
        slots *= 2
    items, count = np.empty(numbers.size, np.int64), 0
    seen = np.zeros(slots, np.int32)  # open addressing; each holds an item's number plus 1
    for i, row in enumerate(rows):
        for kind in range(kinds):
            for at in range(longest if read[kind] else 0):
                item = history[row, kind, at]
                if not item:
                    break
                slot = mix(0, item) & (slots - 1)
                while seen[slot] and items[seen[slot] - 1] != item:
                    slot = (slot + 1) & (slots - 1)
                if not seen[slot]:
                    items[count] = item
                    seen[slot] = count = count + 1
                numbers[kind, i, at], ages[kind, i, at] = seen[slot] - 1, ages_s[row, kind, at]
                lengths[kind, i] = at + 1
    return items[:count], numbers, ages, lengths
