"""The catalogue as it was given: what the `items` topic would hold."""

from collections.abc import Callable, Mapping
from itertools import compress

import msgspec
import numpy as np

from freshrank.messages import Attributes, ItemUpdate
from freshrank.schema.events import BEGINNING, NEVER
from freshrank.schema.keys import keys_of
from freshrank.schema.spelling import normal_name
from freshrank.state.items.catalogue import Catalogue

Listed = dict[str, Attributes | None]  # in the order of their listing; None is a removed item


class Listings:
    """Each item's attributes as text, kept in step with a catalogue, which holds only hashes."""

    def __init__(self, catalogue: Catalogue, cap: int, clock: Callable[[], int]) -> None:
        self._catalogue, self._cap, self._clock = catalogue, cap, clock
        self._listed: Listed = {}
        self._unread: Mapping[str, Attributes] = {}  # a file's rows become dicts only if need be

    def update(self, update: ItemUpdate) -> None:
        self._catalogue.update(update, self._now_ms())
        self._read()
        self._note(str(update.item), None if update.removed else update.attributes or {})

    def update_all(self, items: Mapping[str, Attributes]) -> None:
        self._read()
        self._catalogue.update_all(items, self._now_ms())
        self._unread = items

    def saved(self) -> Listed:
        self._read()
        self._prune()
        return self._listed

    def saved_times(self) -> dict[str, int]:
        """When each was first listed."""
        listed = self.saved()
        return dict(zip(listed, self._catalogue.listed_ms(keys_of(listed)).tolist(), strict=True))

    def begin(self, at_ms: int) -> None:
        """The clock moves for the first time. All that was listed before counts from then."""
        keys = np.append(self._catalogue.listed.used, self._catalogue.removed.used)
        self._catalogue.backdate(keys[keys != 0], at_ms)

    def restore(self, listed: Listed, times: Mapping[str, int]) -> None:
        self.update_all({name: own for name, own in listed.items() if own is not None})
        for name in (name for name, own in listed.items() if own is None):
            self.update(ItemUpdate(name, removed=True))
        self._catalogue.backdate(keys_of(times), np.fromiter(times.values(), np.int64))

    def _now_ms(self) -> int:
        return NEVER if (clock := self._clock()) == BEGINNING else clock

    def _read(self) -> None:
        unread, self._unread = self._unread, {}
        for name, attributes in unread.items():
            self._note(name, attributes)

    def _note(self, name: str, attributes: Attributes | None) -> None:
        if attributes is None or self._listed.get(name) is None:  # it goes to the end
            self._listed.pop(name, None)
        self._listed[name] = attributes and self._compact(attributes)
        if len(self._listed) > 3 * self._cap:  # the catalogue holds `cap` items and removals each
            self._prune()

    def _compact(self, attributes: Attributes) -> Attributes:
        """A vector takes far less room as text than as a list, and means the same."""
        if not (vectors := self._catalogue.declared.vectors):
            return attributes
        return attributes | {
            name: msgspec.json.encode(value).decode()
            for name, value in attributes.items()
            if normal_name(name) in vectors and isinstance(value, list)
        }

    def _prune(self) -> None:
        keys, catalogue = keys_of(self._listed), self._catalogue
        is_held = (catalogue.listed.rows(keys) >= 0) | (catalogue.removed.rows(keys) >= 0)
        self._listed = dict(compress(self._listed.items(), is_held))
