"""The attributes that a file gives its items and users."""

from dataclasses import dataclass, field
from operator import itemgetter

import polars as pl

from freshrank.inputs.mapping.rows import Mapped, messages_of
from freshrank.messages import Attributes, ItemUpdate, UserUpdate
from freshrank.schema.events import PROFILE

Update = ItemUpdate | UserUpdate


@dataclass
class Listing:
    """The attributes that hold from the start, and the updates that wait for their time."""

    items: dict[str, Attributes] = field(default_factory=dict)
    users: dict[str, Attributes] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # items
    later: list[tuple[int, Update]] = field(default_factory=list)
    replaced: int = 0  # rows, by later ones that differ

    def add(self, mapped: Mapped, times: pl.Expr) -> None:
        """An update for which `times` has a null holds from the start."""
        rows = mapped.spelled_out().with_columns(ts=times).filter(pl.col("kind") >= PROFILE)
        for ts, (_, _, update) in zip(rows["ts"], messages_of(rows, ()), strict=True):
            assert isinstance(update, ItemUpdate | UserUpdate)
            if ts is None:
                self._apply(update)
            else:
                self.later.append((ts, update))

    def settle(self) -> None:
        """Put the updates in order. Each id's earliest attributes hold from the start too."""
        timed, self.later, removed = sorted(self.later, key=itemgetter(0)), [], set(self.removed)
        for ts, update in timed:
            if isinstance(update, UserUpdate):
                is_first = update.user not in self.users
            else:
                removed |= {str(update.item)} if update.removed else set()
                is_first = update.item not in self.items and update.item not in removed
            if is_first:
                self._apply(update)
            else:
                self.later.append((ts, update))

    def _apply(self, update: Update) -> None:
        if isinstance(update, UserUpdate):
            self._put(self.users, str(update.user), update.attributes or {})
        elif update.removed:
            self.items.pop(str(update.item), None)
            self.removed.add(str(update.item))
        else:
            self._put(self.items, str(update.item), update.attributes or {})
            self.removed.discard(str(update.item))

    def _put(self, known: dict[str, Attributes], name: str, own: Attributes) -> None:
        self.replaced += known.pop(name, own) != own
        known[name] = own
