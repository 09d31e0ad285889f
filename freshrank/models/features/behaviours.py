"""The sequences of a minibatch, with each shared history and each distinct item held once."""

from typing import Generic, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.models.nn.embeddings import row_of
from freshrank.models.nn.tensors import Column

_HISTORY_COST = 3  # a group's history takes about as much work as this many of its rows
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing


class Sequences(NamedTuple, Generic[Column]):
    """The columns of `Histories`, which describes them."""

    target: Column
    seat: Column
    members: Column
    item: Column
    age: Column
    mask: Column


def number_items(
    history: Array, ages_s: Array, rows: Array, read: Array
) -> tuple[Array, Sequences[Array], Array]:
    """The distinct items of those rows' histories; sequences that name them by number, with the
    targets after them; and the sequences' lengths, [3, groups].

    A sequence that is not `read` is empty.
    """
    seat, members = _groups(history, ages_s, rows)
    items, numbers, ages, mask, lengths = _number(history, ages_s, rows[members[:, 0]], read)
    ages += 1  # in place, as fresh arrays of this size cost more than the arithmetic
    np.log(ages, out=ages)
    ages /= 5
    ages -= 1
    targets = np.arange(len(items), len(items) + len(rows))
    return items, Sequences(targets, seat, members, numbers, ages, mask), lengths


@kernel
def item_bags(items: Array, attributes: Array, table_rows: int) -> tuple[Array, Array]:
    """As a `Ragged`, the embedding rows of each item's id and of its attributes."""
    starts = np.zeros(len(items) + 1, np.int64)
    values, at = np.empty(len(items) + attributes.size, np.int64), 0
    for i, item in enumerate(items):
        values[at] = row_of(item, table_rows)
        at += item != 0
        for j in range(attributes.shape[1]):
            if not attributes[i, j]:
                break
            values[at] = attributes[i, j]
            at += 1
        starts[i + 1] = at
    return starts, values[:at]


@kernel
def _groups(history: Array, ages_s: Array, rows: Array) -> tuple[Array, Array]:
    """Cut each run of rows that have one history into groups, of the width that costs least."""
    runs, count = np.zeros(len(rows), np.int64), 0
    for i, row in enumerate(rows):
        count += not (i and _same_history(history, ages_s, row, rows[i - 1]))
        runs[count - 1] += 1
    width, groups = 1, len(rows)
    for tried in runs[:count]:
        needed = 0
        for run in runs[: count if tried > 1 and tried != width else 0]:
            needed += (run + tried - 1) // tried
        if 0 < needed * (_HISTORY_COST + tried) < groups * (_HISTORY_COST + width):
            width, groups = tried, needed

    seat, members = np.empty(len(rows), np.int64), np.empty(groups * width, np.int64)
    first = at = 0
    for run in runs[:count]:
        for i in range(run + -run % width):
            members[at + i] = first + min(i, run - 1)
        for i in range(run):
            seat[first + i] = at + i
        first, at = first + run, at + run + -run % width
    return seat, members.reshape(groups, width)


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
    numbers = np.empty((kinds, len(rows), longest), np.int32)
    ages, mask = np.zeros(numbers.shape, np.float32), np.zeros(numbers.shape, np.bool_)
    lengths = np.zeros((kinds, len(rows)), np.int64)
    bits = 1
    while 1 << bits < 2 * numbers.size:
        bits += 1
    items, count, shift = np.empty(numbers.size, np.int64), 0, np.uint64(64 - bits)
    seen = np.full(1 << bits, numbers.size, np.uint32)  # open addressing, of items' numbers
    for i, row in enumerate(rows):
        for kind in range(kinds):
            for at in range(longest):
                numbers[kind, i, at] = i  # or on a GPU, padding would queue up for one address
            for at in range(longest if read[kind] else 0):
                item = history[row, kind, at]
                if not item:
                    break
                # No branch asks whether the item is new, which could not be predicted.
                slot, items[count] = np.uint64(item) * _SPREAD >> shift, item
                seen[slot] = min(seen[slot], count)
                while items[seen[slot]] != item:
                    slot = (slot + np.uint64(1)) & np.uint64(len(seen) - 1)
                    seen[slot] = min(seen[slot], count)
                numbers[kind, i, at], ages[kind, i, at] = seen[slot], ages_s[row, kind, at]
                count += seen[slot] == count
                mask[kind, i, at], lengths[kind, i] = True, at + 1
    return items[:count], numbers, ages, mask, lengths
