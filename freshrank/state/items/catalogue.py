"""The `items` topic as a table: each item's latest attributes, and which items were removed."""

from collections.abc import Iterable, Mapping

import numpy as np

from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.jit import kernel
from freshrank.kernels.key_queue import KeyQueue
from freshrank.messages import Attributes, ItemUpdate
from freshrank.rules.columns import field_bits, words_of, words_of_each
from freshrank.rules.tree import Field
from freshrank.schema.attribute_columns import tokens_of_each
from freshrank.schema.content import plain_tokens
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import NEVER, tokens_of
from freshrank.schema.keys import key_of, keys_of
from freshrank.schema.tokens import FIELD_MASK, mix
from freshrank.state.items.changes import Changes
from freshrank.state.items.word_rows import WordRows

_NO_KEYS = np.zeros(0, np.int64)

_MAX_MET = 10_000  # names of attributes


class Catalogue:
    """The listed items with their attributes, and the removed ones.

    It holds at most `cap` items and as many removals; past that, the first that was added goes.
    A time is in epoch milliseconds, and NEVER if it is not known.
    """

    def __init__(self, cap: int, declared: Declared = UNDECLARED) -> None:
        self._cap, self.declared = cap, declared
        self.changes = Changes(cap // 4 + 1)  # the keys that came, went or changed in any way
        self.restricted = Changes(cap // 4 + 1)  # those that a list may have to give up
        self.relisted = Changes(cap // 4 + 1)  # those with a later record than their first
        self._watched: set[int] = set()  # fields' bits
        self._met: set[int] = set()  # those of all that some item has had
        self._store_removed(_NO_KEYS, _NO_KEYS)
        nothing = Ragged.blank(0)
        self._store(_NO_KEYS, np.zeros(0, object), _NO_KEYS, nothing, nothing)

    def watch(self, names: Iterable[str]) -> None:
        """From now on, a change to one of these attributes is `restricted`."""
        self._watched |= {field_bits(Field("item", name)) for name in names}

    def has_met(self, name: str) -> bool:
        """Whether any item may have had this attribute."""
        return field_bits(Field("item", name)) in self._met or len(self._met) >= _MAX_MET

    def update_all(self, items: Mapping[str, Attributes], at_ms: int = NEVER) -> None:
        """As if each item were updated in turn. An empty catalogue is filled a column at a time."""
        if len(self.listed) or len(self.removed) or not items:
            for name, attributes in items.items():
                self.update(ItemUpdate(name, attributes), at_ms)
            return
        kept = np.arange(len(items))[-self._cap :]
        names = np.array(list(items), object)[kept]
        tokens = take(tokens_of_each("item", items, self.declared), kept)
        values = take(words_of_each(items, self.declared), kept)
        self._store(keys_of(names), names, np.full(len(kept), at_ms), tokens, values)
        self._note_fields(np.unique(values.values[::2] & FIELD_MASK).tolist())
        self.changes.extend(self.listed.used)
        if self._watched:
            self.restricted.extend(self.listed.used)

    def update(self, update: ItemUpdate, at_ms: int = NEVER) -> None:
        name = str(update.item)
        key = key_of(name)
        row, removal = self.listed.row(key), self.removed.row(key) if self.removed else -1
        first_ms = min(self._listed_ms[row], self._removed_ms[removal])
        if update.removed:
            self._leave(self.listed, row)
            if removal < 0:
                self._removed_ms[self._enter(self.removed, key)] = first_ms
                self.changes.append(key)
                self.restricted.append(key)
        else:
            self._leave(self.removed, removal)
            if first_ms < at_ms:
                self.relisted.append(key)
            row = row if row >= 0 else self._enter(self.listed, key)
            self._names[row], self._listed_ms[row] = name, min(first_ms, at_ms)
            self._describe(key, row, update.attributes)
        self._tidy()

    def backdate(self, keys: Array, at_ms: Array | int) -> None:
        """These items, listed or removed, were first listed no later than that."""
        for queue, times in ((self.listed, self._listed_ms), (self.removed, self._removed_ms)):
            rows = queue.rows(keys)
            times[rows] = np.minimum(times[rows], at_ms)
            times[-1] = NEVER
        self.changes.extend(keys)

    def attributes(self, items: Array) -> Ragged:
        """The items' plain tokens, without their words and vectors."""
        tokens = self.tokens(items)
        return tokens if self.declared == UNDECLARED else plain_tokens(tokens)

    def tokens(self, items: Array) -> Ragged:
        return self._tokens.take(self.listed.rows(items))

    def values(self, items: Array) -> Ragged:
        """Each item's attributes as rules read them, in the words of `rules.columns`."""
        return self._values.take(self.listed.rows(items))

    def listed_ms(self, items: Array) -> Array:
        """When each was first listed, be it removed by now."""
        listed, removed = self.listed.rows(items), self.removed.rows(items)
        first: Array = np.minimum(self._listed_ms[listed], self._removed_ms[removed])
        return first

    def name(self, key: int) -> str | None:
        row = self.listed.row(key)
        return self._names[row] if row >= 0 else None

    def newest(self, count: int) -> Array:
        return _newest(self.listed.used, count)

    def draw(self, seeds: Array) -> Array:
        """A listed key for each seed, all equally likely. There must be one."""
        return _draw(self.listed.used, seeds)

    def _describe(self, key: int, row: int, attributes: Attributes | None) -> None:
        words = words_of("item", attributes, self.declared)
        if self._watched and self._watched_in(self._values.row(row)) != self._watched_in(words):
            self.restricted.append(key)
        self._note_fields(words[::2])
        self._tokens.put(row, tokens_of("item", attributes, self.declared))
        self._values.put(row, words)
        self.changes.append(key)

    def _watched_in(self, words: list[int]) -> set[int]:
        return {word for word in words[::2] if word & FIELD_MASK in self._watched}

    def _note_fields(self, words: list[int]) -> None:
        if len(self._met) < _MAX_MET:
            self._met.update([word & FIELD_MASK for word in words])

    def _enter(self, queue: KeyQueue, key: int) -> int:
        if len(queue) == self._cap:
            oldest = queue.oldest()
            if queue is self.listed:
                self.restricted.append(queue.keys[oldest])
            self._leave(queue, oldest)
        return queue.add(key)

    def _leave(self, queue: KeyQueue, row: int) -> None:
        if row >= 0:
            self.changes.append(queue.keys[row])
            queue.drop(row)

    def _tidy(self) -> None:
        """Leave room for any one update."""
        if self.removed.untidy:
            rows = np.flatnonzero(self.removed.used)
            self._store_removed(self.removed.keys[rows], self._removed_ms[rows])
        if self.listed.untidy:
            rows = np.flatnonzero(self.listed.used)
            columns = self.listed.keys[rows], self._names[rows], self._listed_ms[rows]
            self._store(*columns, self._tokens.take(rows), self._values.take(rows))

    def _store(
        self, keys: Array, names: Array, listed_ms: Array, tokens: Ragged, values: Ragged
    ) -> None:
        self.listed = KeyQueue(keys)
        room = len(self.listed.keys)
        self._names: Array = np.empty(room, object)
        self._names[: len(keys)] = names
        self._listed_ms = _with_room(listed_ms, room)
        self._tokens, self._values = WordRows(tokens, room), WordRows(values, room)

    def _store_removed(self, keys: Array, listed_ms: Array) -> None:
        self.removed = KeyQueue(keys)
        self._removed_ms = _with_room(listed_ms, len(self.removed.keys))


def _with_room(times: Array, room: int) -> Array:
    """Row -1 is that of an unknown item."""
    return np.append(times, np.full(room + 1 - len(times), NEVER))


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
