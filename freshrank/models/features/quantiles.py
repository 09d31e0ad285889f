"""Numbers become categories: the quantile they fall in, among the values shown so far."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record, length
from freshrank.kernels.jit import inlined, loop, routine
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK, mix

QUANTILES = 16
MAX_FIELDS = 512  # numeric fields beyond these fall in one bucket each
SAMPLE = 1024
MEMORY = 256 * SAMPLE  # values; older ones fade from the sample, so that the edges follow drift

_FIELD = np.dtype([("field", "<i8"), ("seen", "<i8"), ("sample", "<u4", (SAMPLE,))])


class Quantiles:
    """A sorted reservoir sample for each numeric field."""

    def __init__(self, levels: int = QUANTILES) -> None:
        self._levels = levels
        self.table = ArrayTable(MAX_FIELDS, _FIELD)

    def bucket(self, tokens: Ragged) -> Ragged:
        """A copy of the tokens in which each number is replaced by its quantile."""
        copied = Ragged(tokens.starts, tokens.values.copy())
        self.observe(copied, np.zeros(length(tokens), np.bool_))
        return copied

    def observe(self, tokens: Ragged, is_sampled: Array | None = None) -> None:
        """Sample those rows' numbers, or all, and replace every one by its quantile in place."""
        if is_sampled is None:
            is_sampled = np.ones(length(tokens), np.bool_)
        _bucket(self.table.values, self.table.dirty, *tokens, is_sampled, self._levels)


@loop
def _bucket(
    fields: Array, dirty: Array, starts: Array, tokens: Array, is_sampled: Array, levels: int
) -> None:
    row = 0
    for i in range(starts[0], starts[-1]):
        token = tokens[i]
        if token < NUMBER:
            continue
        while starts[row + 1] <= i:
            row += 1
        key, value = token & (NUMBER | FIELD_MASK), token & VALUE_MASK
        slot, quantile = _slot(fields, key), 0
        if slot >= 0:
            field = fields[slot]
            if is_sampled[row]:
                field.field = key
                _sample(field, value)
                dirty[slot] = CHANGED
            size = min(field.seen, SAMPLE)
            quantile = _rank(field.sample, size, value) * levels // (size + 1)
        tokens[i] = token & FIELD_MASK | quantile


@inlined
def _slot(fields: Array, key: int) -> int:
    for probe in range(MAX_FIELDS):
        slot = (mix(0, key) + probe) % MAX_FIELDS
        if fields[slot].field == key or fields[slot].field == 0:
            return slot
    return -1


@inlined
def _rank(sample: Array, size: int, value: int) -> int:
    """How many are smaller. The search takes no branch that depends on them."""
    low = 0
    while size > 1:
        half = size // 2
        low += half * (sample[low + half - 1] < value)
        size -= half
    return low + (size > 0 and sample[low] < value)


@routine
def _sample(field: Record, value: int) -> None:
    """Let the value take a free or a random slot, then slide it to where it sorts."""
    hole = field.seen
    field.seen += 1
    if hole >= SAMPLE:
        hole = mix(field.field, field.seen) % min(field.seen, MEMORY)
        if hole >= SAMPLE:
            return
    sample, size = field.sample, min(field.seen, SAMPLE)
    while hole > 0 and sample[hole - 1] > value:
        sample[hole] = sample[hole - 1]
        hole -= 1
    while hole + 1 < size and sample[hole + 1] < value:
        sample[hole] = sample[hole + 1]
        hole += 1
    sample[hole] = value
