"""The `items` topic as a table: each item's latest attributes, and which items were removed."""

from collections import OrderedDict
from itertools import islice
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Ragged, take
from freshrank.events import key_of, tokens_of
from freshrank.messages import ItemUpdate


class _Listing(NamedTuple):
    name: str
    tokens: bytes


class Catalogue:
    """At most `cap` items and as many removals; past that, the first that was added goes."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._listed: OrderedDict[int, _Listing] = OrderedDict()
        self.removed: OrderedDict[int, None] = OrderedDict()

    def update(self, update: ItemUpdate) -> None:
        name = str(update.item)
        key = key_of(name)
        if update.removed:
            self._listed.pop(key, None)
            self.removed[key] = None
        else:
            tokens = np.array(tokens_of("item", update.attributes), np.int64)
            self._listed[key] = _Listing(name, tokens.tobytes())
            self.removed.pop(key, None)
        for entries in (self._listed, self.removed):
            if len(entries) > self._cap:
                entries.popitem(last=False)

    def attributes(self, items: Array) -> Ragged:
        distinct, inverse = np.unique(items, return_inverse=True)
        listings = map(self._listed.get, distinct.tolist())
        return take(Ragged.from_words([one and one.tokens for one in listings]), inverse)

    def name(self, key: int) -> str | None:
        listing = self._listed.get(key)
        return listing and listing.name

    def newest(self, count: int) -> list[int]:
        return list(islice(reversed(self._listed), count))
