"""A log and its users' attributes as batches of `Events`, for a replay."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
import polars as pl

from freshrank.inputs.files.log import Log, complete_log
from freshrank.inputs.files.timeline import timeline
from freshrank.inputs.mapping.rows import decoded
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.key_index import KeyIndex, numbered
from freshrank.messages import Attributes
from freshrank.schema.attribute_columns import tokens_of_each
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import EVENT, IMPRESSION, PROFILE, Events, tokens_of
from freshrank.schema.features import NO_POSITION
from freshrank.schema.keys import keys_of

BATCH_EVENTS = 32_768
LEAST_EVENTS = 256  # of a batch that ends early, where attributes change
REMEMBERED_IDS = 1 << 20


def profiles(users: Mapping[str, Attributes], declared: Declared = UNDECLARED) -> Iterator[Events]:
    names, tokens = np.array(list(users), object), tokens_of_each("user", users, declared)
    for start in range(0, len(names), BATCH_EVENTS):
        own = np.arange(start, min(start + BATCH_EVENTS, len(names)))
        rows = np.zeros(len(own), EVENT)
        rows["kind"], rows["slate"], rows["position"] = PROFILE, 1, NO_POSITION
        rows["user"] = keys_of(names[own])
        no_items = np.full(len(own), "", object)
        yield Events(rows, take(tokens, own), names[own], no_items, Ragged.blank(len(own)))


def batches(log: Log, feedback_delay_ms: int, first_id: int) -> Iterator[tuple[Events, Array]]:
    """Events in time order, and their rows. A flat log's ids count from `first_id`.

    Those of one instant stay together, as the clock passes them all at once. Where the timeline's
    stretches were cut makes no difference.
    """
    converter = _Converter(log, first_id)
    changes = np.array([ts for ts, _ in log.listing.later], np.int64)
    rest: list[pl.DataFrame] = []
    for stretch in chain(timeline(log, feedback_delay_ms), [None]):
        events = pl.concat(rest if stretch is None else [*rest, stretch], how="diagonal")
        ts, start = events["ts"].to_numpy(), 0
        while start < len(ts):
            change = changes[changes.searchsorted(ts[start], "right") :][:1]
            ends = [*ts.searchsorted(change).clip(start + LEAST_EVENTS), start + BATCH_EVENTS]
            if min(ends) >= len(ts) and stretch is not None:
                break
            stop = int(ts.searchsorted(ts[min(*ends, len(ts)) - 1], side="right"))
            yield converter.convert(complete_log(events[start:stop]))
            start = stop
        rest = [events[start:]]


class _Converter:
    def __init__(self, log: Log, first_id: int) -> None:
        self._contexts = Ragged.of(
            [[], *(tokens_of("context", one, log.declared) for one in log.contexts)]
        )
        self._is_flat, self._first_id = log.is_flat, first_id
        self._users, self._items = _Ids(), _Ids()

    def convert(self, events: pl.DataFrame) -> tuple[Events, Array]:
        rows, numbers = np.zeros(events.height, EVENT), events["row"].to_numpy()
        for name in ("kind", "ts", "position", "head", "value", "undo"):
            rows[name] = events[name].to_numpy()
        user_names, rows["user"] = self._users.look_up(events["user"])
        item_names, rows["item"] = self._items.look_up(events["item"])
        shown = events["kind"].to_numpy() == IMPRESSION
        if self._is_flat:
            ids = ~(self._first_id + numbers)
            rows["id"], rows["impression"], rows["slate"] = ids, ids * ~shown, 1
        else:
            rows["id"], rows["impression"] = _keys(events["id"]), _keys(events["impression"])
            rows["slate"] = events["slate"].to_numpy()
        tokens = take(self._contexts, (events["context"].to_numpy().astype(np.int64) + 1) * shown)
        features = Ragged.blank(len(rows))
        if events["features"].count():
            codes, firsts = numbered(_hashes(texts := events["features"].fill_null("{}")))
            distinct = [tokens_of("candidate", decoded(text)) for text in texts[firsts]]
            features = take(Ragged.of(distinct), codes)
        return Events(rows, tokens, user_names, item_names, features), numbers


class _Ids:
    """Makes a string and a key of each distinct id once. When it is full, it starts afresh."""

    def __init__(self) -> None:
        self._clear(room=0)

    def look_up(self, ids: pl.Series) -> tuple[Array, Array]:
        if len(self._index) + len(ids) > len(self._keys):
            self._clear(room=REMEMBERED_IDS + len(ids))
        numbers, firsts = self._index.add(_hashes(ids))
        names = ids.gather(firsts).to_list()
        new = slice(len(self._index) - len(firsts), len(self._index))
        self._names[new], self._keys[new] = names, keys_of(names)
        return self._names.take(numbers), self._keys.take(numbers)

    def _clear(self, room: int) -> None:
        self._index = KeyIndex()
        self._names: Array = np.empty(room, object)
        self._keys: Array = np.empty(room, np.int64)


def _keys(ids: pl.Series) -> Array:
    """0 where there is no id."""
    keys = np.zeros(len(ids), np.int64)
    keys[ids.is_not_null().to_numpy()] = keys_of(ids.drop_nulls().to_list())
    return keys


def _hashes(cells: pl.Series) -> Array:
    """A number that tells each cell from the different ones, in this process alone."""
    return cells.hash().to_numpy().view(np.int64)
