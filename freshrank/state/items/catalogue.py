"""The `items` topic as a table: each item's latest attributes, and which items were removed."""

from collections.abc import Mapping

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.key_queue import KeyQueue
from freshrank.messages import Attributes, ItemUpdate
from freshrank.schema.attribute_columns import tokens_of_each
from freshrank.schema.content import UNDECLARED, Declared, plain_tokens
from freshrank.schema.events import MAX_TOKENS, key_of, keys_of, tokens_of
from freshrank.schema.tokens import mix
from freshrank.state.items.changes import Changes

_NO_KEYS = np.zeros(0, np.int64)


class Catalogue:
    """The listed items with their attributes, and the removed ones.

    It holds at most `cap` items and as many removals; past that, the first that was added goes.
    Updates append to arrays, which are packed anew with as much room again when they are full.
    """

    def __init__(self, cap: int, declared: Declared = UNDECLARED) -> None:
        self._cap, self.declared = cap, declared
        self.removed = KeyQueue(_NO_KEYS)
        self.changes = Changes(cap // 4 + 1)  # the keys that came or went, listed or removed
        self._tokens: Array = np.empty(MAX_TOKENS, np.int64)
        self._used = 0  # of the tokens
        self._store(_NO_KEYS, np.zeros(0, object), np.zeros((0, 2), np.int64))

    def update_all(self, items: Mapping[str, Attributes]) -> None:
        """As if each item were updated in turn. An empty catalogue is filled a column at a time."""
        if len(self.listed) or len(self.removed) or not items:
            for name, attributes in items.items():
                self.update(ItemUpdate(name, attributes))
            return
        kept = np.arange(len(items))[-self._cap :]
        names = np.array(list(items), object)[kept]
        starts, self._tokens = tokens_of_each("item", items, self.declared)
        self._store(keys_of(names), names, np.column_stack([starts[kept], starts[kept + 1]]))
        self._pack_tokens()
        self.changes.extend(self.listed.used)

    def update(self, update: ItemUpdate) -> None:
        name = str(update.item)
        key = key_of(name)
        if update.removed:
            self._leave(self.listed, self.listed.row(key))
            self._enter(self.removed, key)
        else:
            if self.removed:
                self._leave(self.removed, self.removed.row(key))
            tokens = tokens_of("item", update.attributes, self.declared)
            row = self._enter(self.listed, key)
            start, self._used = self._used, self._used + len(tokens)
            self._tokens[start : self._used] = tokens
            self._names[row], self._spans[row, 0], self._spans[row, 1] = name, start, self._used
        self._tidy()

    def attributes(self, items: Array) -> Ragged:
        """The items' plain tokens, without their words and vectors."""
        tokens = self.tokens(items)
        return tokens if self.declared == UNDECLARED else plain_tokens(tokens)

    def tokens(self, items: Array) -> Ragged:
        rows = self.listed.rows(np.ascontiguousarray(items))
        return Ragged(*_gather(self._spans, self._tokens, rows))

    def name(self, key: int) -> str | None:
        row = self.listed.row(key)
        return self._names[row] if row >= 0 else None

    def newest(self, count: int) -> Array:
        return _newest(self.listed.used, count)

    def draw(self, seeds: Array) -> Array:
        """A listed key for each seed, all equally likely. There must be one."""
        return _draw(self.listed.used, seeds)

    def _enter(self, queue: KeyQueue, key: int) -> int:
        if (row := queue.row(key)) < 0:
            if len(queue) == self._cap:
                self._leave(queue, queue.oldest())
            row = queue.add(key)
            self.changes.append(key)
        return row

    def _leave(self, queue: KeyQueue, row: int) -> None:
        if row >= 0:
            self.changes.append(queue.keys[row])
            queue.drop(row)

    def _tidy(self) -> None:
        """Leave room for any one update."""
        if self.removed.untidy:
            self.removed = KeyQueue(self.removed.used[self.removed.used != 0])
        if self.listed.untidy:
            rows = np.flatnonzero(self.listed.used)
            self._store(self.listed.keys[rows], self._names[rows], self._spans[rows])
        if self._used + MAX_TOKENS > len(self._tokens):
            self._pack_tokens()

    def _store(self, keys: Array, names: Array, spans: Array) -> None:
        self.listed = KeyQueue(keys)
        self._names: Array = np.empty(len(self.listed.keys), object)
        self._spans: Array = np.zeros((len(self.listed.keys) + 1, 2), np.int64)  # row -1 is empty
        self._names[: len(keys)], self._spans[: len(keys)] = names, spans

    def _pack_tokens(self) -> None:
        rows = np.flatnonzero(self.listed.used)
        starts, tokens = _gather(self._spans, self._tokens, rows)
        self._spans[rows, 0], self._spans[rows, 1] = starts[:-1], starts[1:]
        self._used = len(tokens)
        self._tokens = np.empty(2 * (len(tokens) + len(rows) + MAX_TOKENS), np.int64)
        self._tokens[: self._used] = tokens


@kernel
def _gather(spans: Array, tokens: Array, rows: Array) -> tuple[Array, Array]:
    starts, sources = np.zeros(len(rows) + 1, np.int64), np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        sources[i] = spans[rows[i], 0]
        starts[i + 1] = starts[i] + spans[rows[i], 1] - sources[i]
    values = np.empty(starts[-1], np.int64)
    for i in range(len(rows)):
        for j in range(starts[i + 1] - starts[i]):
            values[starts[i] + j] = tokens[sources[i] + j]
    return starts, values


@kernel
def _newest(keys: Array, count: int) -> Array:
    newest, found = np.empty(count, np.int64), 0
    for row in range(len(keys) - 1, -1, -1):
        if found == count:
            break
        newest[found] = keys[row]
        found += keys[row] != 0
    return newest[:found]


@kernel
def _draw(keys: Array, seeds: Array) -> Array:
    drawn = np.zeros(len(seeds), np.int64)
    for i in range(len(seeds)):
        attempt = 0
        while not drawn[i]:  # half of the rows may be blank
            drawn[i] = keys[mix(seeds[i], attempt) % len(keys)]
            attempt += 1
    return drawn
