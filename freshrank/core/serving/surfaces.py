"""The surfaces by name, and what to tell an operator whose rules leave lists empty."""

from collections import Counter

import numpy as np

from freshrank.config import Settings
from freshrank.config.lists import DEFAULT_SURFACE, Surface
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.list_request import DEFAULT, ListRequest
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.ruled_view import ItemViews
from freshrank.core.serving.surface_rules import SurfaceRules
from freshrank.errors import RuleError
from freshrank.rules.columns import ID, MISSING
from freshrank.rules.tree import PUBLISHED, Field
from freshrank.state.items.catalogue import Catalogue

PATIENCE = 20  # lists in a row with no item that passes, before that is reported
_ODD_ONE_IN = 100  # of an attribute's values that cannot be read, from which that is reported


class Surfaces:
    """Gives the rules for each request. All of them share one cache of views."""

    def __init__(
        self, settings: Settings, bundle: ModelBundle, catalogue: Catalogue, item_views: ItemViews
    ) -> None:
        self._settings = settings
        self._bundle = bundle
        self._catalogue = catalogue
        self.by_name = settings.all_surfaces
        self.item_views = item_views
        self._plain = {name: self._rules(ListRequest(name)) for name in self.by_name}
        self._last = DEFAULT, self._plain[DEFAULT_SURFACE]
        self._fields = {name: own.item_fields for name, own in self.by_name.items()}
        self._empty = Counter[str]()
        self._why_empty: dict[str, str] = {}
        self._ordered = {name for own in self.by_name.values() for name in own.ordered_item_fields}
        self._odd: list[str] = []
        self._look_at = 0, 0  # the table's epoch and count of changes
        catalogue.watch(set[str]().union(*self._fields.values()))

    @property
    def troubles(self) -> list[str]:
        """It only reads, so it may be asked while a list is being made."""
        knows_items = self._bundle.version or len(self._catalogue.listed)
        return [
            f"The rules of {_title(name)} read item.{field}, which no item has. Check its "
            "spelling, and that `items` has it."
            for name, fields in self._fields.items()
            for field in sorted(fields - {ID, PUBLISHED})
            if knows_items and not self._catalogue.has_met(field)
        ] + [*self._odd, *self._why_empty.copy().values()]

    def named(self, name: str) -> Surface:
        if name not in self.by_name:
            known = ", ".join(self.by_name)
            raise RuleError(f"there is no surface {name[:40]!r}; the surfaces are {known}")
        return self.by_name[name]

    def rules(self, request: ListRequest) -> SurfaceRules:
        if request is not self._last[0]:  # each step of making a list asks again
            plain = (
                self._plain.get(request.surface)
                if request == ListRequest(request.surface)
                else None
            )
            self._last = request, plain or self._rules(request)
        return self._last[1]

    def catch_up(self) -> None:
        if any(self._fields.values()):
            self.item_views.table.catch_up()
            for name in set[str]().union(*self._fields.values()) - {PUBLISHED}:
                self.item_views.table.column(Field("item", name))

    def note(self, request: ListRequest, query: Query) -> None:
        """These users are getting their lists."""
        self._look_for_odd_values()
        name = request.surface
        is_ruled = self.by_name[name].where or self.by_name[name].max_age
        if not is_ruled or request.where or not all(query.users) or not len(query.eligible):
            return
        if any(len(view) for view, _ in query.groups):
            self._empty[name] = 0
            self._why_empty.pop(name, None)
            return
        self._empty[name] += len(query.users)
        if self._empty[name] >= PATIENCE:
            lacking = " or ".join(map(str, self.rules(request).unreadable(query.views)))
            hint = f"The last user has no usable {lacking}, and a missing value fails the rule."
            self._why_empty[name] = (
                f"The lists of {_title(name)} are empty, since no item passes its rules. "
                f"{hint if lacking else 'Check `where` and `max_age`.'}"
            )

    def _look_for_odd_values(self) -> None:
        """It takes a pass over the items, so it waits until a thousandth of them have changed."""
        table = self.item_views.table
        if not (self._ordered and table.epoch):
            return
        table.catch_up()
        if (table.epoch, table.changes.count) < self._look_at:
            return
        self._look_at = table.epoch, table.changes.count + 1 + len(table.keys) // 1000
        found = []
        for name in sorted(self._ordered - {ID}):
            column = table.column(Field("item", name))
            is_given = (column.identities != MISSING) & (table.keys != 0)
            odd = table.keys[is_given & np.isnan(column.numbers)]
            if _ODD_ONE_IN * len(odd) >= max(int(is_given.sum()), 1):
                effect = "age from their first listing" if name == PUBLISHED else "fail"
                found.append(
                    f"item.{name} is no number, truth or ISO 8601 time in {len(odd):,} items, such "
                    f"as {self._catalogue.name(int(odd[0]))!r}. Under the rules, they {effect}."
                )
        self._odd = found

    def _rules(self, request: ListRequest) -> SurfaceRules:
        surface = self.named(request.surface)
        return SurfaceRules(self._settings, surface, request, self._catalogue, self.item_views)


def _title(name: str) -> str:
    return "[lists]" if name == DEFAULT_SURFACE else f"[surfaces.{name}]"
