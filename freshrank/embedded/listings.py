"""The catalogue as it was given: what the `items` topic would hold."""

from collections.abc import Mapping
from itertools import compress

from freshrank.messages import Attributes, ItemUpdate
from freshrank.schema.events import keys_of
from freshrank.state.items.catalogue import Catalogue

Listed = dict[str, Attributes | None]  # in the order of their listing; None is a removed item


class Listings:
    """Each item's attributes as text, kept in step with a catalogue, which holds only hashes."""

    def __init__(self, catalogue: Catalogue, cap: int) -> None:
        self._catalogue, self._cap = catalogue, cap
        self._listed: Listed = {}
        self._unread: Mapping[str, Attributes] = {}  # a file's rows become dicts only if need be

    def update(self, update: ItemUpdate) -> None:
        self._catalogue.update(update)
        self._read()
        self._note(str(update.item), None if update.removed else update.attributes or {})

    def update_all(self, items: Mapping[str, Attributes]) -> None:
        self._read()
        self._catalogue.update_all(items)
        self._unread = items

    def saved(self) -> Listed:
        self._read()
        self._prune()
        return self._listed

    def restore(self, listed: Listed) -> None:
        self.update_all({name: own for name, own in listed.items() if own is not None})
        for name in (name for name, own in listed.items() if own is None):
            self.update(ItemUpdate(name, removed=True))

    def _read(self) -> None:
        unread, self._unread = self._unread, {}
        for name, attributes in unread.items():
            self._note(name, attributes)

    def _note(self, name: str, attributes: Attributes | None) -> None:
        if attributes is None or self._listed.get(name) is None:  # it goes to the end
            self._listed.pop(name, None)
        self._listed[name] = attributes
        if len(self._listed) > 3 * self._cap:  # the catalogue holds `cap` items and removals each
            self._prune()

    def _prune(self) -> None:
        keys, catalogue = keys_of(self._listed), self._catalogue
        is_held = (catalogue.listed.rows(keys) >= 0) | (catalogue.removed.rows(keys) >= 0)
        self._listed = dict(compress(self._listed.items(), is_held))
