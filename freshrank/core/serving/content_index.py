"""Finds listed items by their content: like one item, or like what a user clicks and says."""

import weakref
from typing import Protocol

import numpy as np

from freshrank.core.serving.signature_scans import HALF, LAST_ROW, by_closeness, nearest, vote
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.key_index import numbered
from freshrank.kernels.key_queue import KeyQueue
from freshrank.models.content.sketches import Sketcher, signatures
from freshrank.schema.declared import UNDECLARED
from freshrank.schema.features import CLICKS, DISLIKES, UserFeatures
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader

_SAMPLE = 2048  # items, by which a `Sketcher` judges, and that are sketched together
_AT_ONCE = 1 << 17  # changed items that one call sketches; the rest wait for the next calls
_REDONE = 64  # items that a call sketches again, after the `Sketcher` has changed
_SCANNED = 1 << 17  # items for one user: the newest half, and a stretch of the others
_PLAIN_PART = 4  # with no words or vectors many items are alike, so a scan is so much shorter
_SHORTLIST = 1024  # of them, at most, are compared with each click
_KEPT_TRAITS = 4096  # the signatures of profiles and contexts, which users share
_SMALL_VIEW = 8192  # items; it is scanned alone
# What a user's latest clicks, latest dislikes, profile and context count for.
_CLICKS, _DISLIKES = 0.75 ** np.arange(8), np.full(2, -0.5)
_WEIGHTS = np.array([*_CLICKS, *_DISLIKES, 0.7, 1.0])


class Allowed(Protocol):
    """The items that a search may give."""

    def __len__(self) -> int: ...

    def holds(self, keys: Array) -> Array: ...

    @property
    def keys(self) -> Array: ...


_INDEXES: "weakref.WeakKeyDictionary[Catalogue, ContentIndex]" = weakref.WeakKeyDictionary()


class ContentIndex:
    """A signature of 64 bytes for each listed item. It follows the catalogue by its changes."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue: Catalogue = weakref.proxy(catalogue)
        self._changes = Reader(catalogue.changes)
        self._sketcher = Sketcher(Ragged.blank(0), catalogue.declared)
        self._traits: dict[int, Array] = {}
        self._changes_left = 0  # until the sketcher is made anew
        self._waiting = self._stale = none = np.zeros(0, np.int64)
        self._store(none, np.zeros((2, 0, HALF), np.uint64))

    @staticmethod
    def of(catalogue: Catalogue) -> "ContentIndex":
        """The one index of that catalogue. It costs nothing until it is asked."""
        if catalogue not in _INDEXES:
            _INDEXES[catalogue] = ContentIndex(catalogue)
        return _INDEXES[catalogue]

    def like(self, key: int, view: Allowed, count: int) -> Array:
        """Up to `count` other keys of the view, the most alike first. It scans every item."""
        self.catch_up()
        own = signatures(self._sketches(np.array([key])))
        rows = self._rows_of(view)
        depth = max(_SHORTLIST, count + 1)
        shortlist = self._shortlist(own[0, :HALF], rows, 0, len(self._keys.used), depth)
        [keys] = self._best(shortlist[None], own[None], np.ones((1, 1)), view, 4 * count + 1)
        keys = keys[(keys != key) & (keys != 0)][: 4 * count]
        likeness = self.likeness(key, keys)
        best = np.argsort(-likeness, kind="stable")[:count]
        found: Array = keys[best[likeness[best] > 0]]
        return found

    def likeness(self, key: int, keys: Array) -> Array:
        """The cosine of that item's content and each of theirs, as float32; 0 if one has none."""
        self.catch_up()
        cosines: Array = self._sketches(keys) @ self._sketches(np.array([key]))[0]
        return cosines.clip(-1, 1)

    def wanted(self, users: UserFeatures) -> Array:
        """[users, clicks, dislikes and traits, words] signatures, which no view changes."""
        self.catch_up()
        history = users.with_history(max(len(_CLICKS), users.history.shape[2])).history
        latest = history[:, CLICKS, : len(_CLICKS)], history[:, DISLIKES, : len(_DISLIKES)]
        own = self._keys.rows(np.concatenate(latest, 1).ravel()).reshape(len(history), -1)
        wanted = np.empty((len(own), len(_WEIGHTS), 2 * HALF), np.uint64)
        wanted[:, :-2, :HALF], wanted[:, :-2, HALF:] = self._halves.take(own, 1)
        wanted[:, -2] = self._of_traits("user", users.profile)
        wanted[:, -1] = self._of_traits("context", users.context)
        return wanted

    def suited(
        self,
        users: UserFeatures,
        view: Allowed,
        count: int,
        wanted: Array | None = None,
        compared: int = _SHORTLIST,
    ) -> Array:
        """[users, count] keys of the view, the best first, padded with 0."""
        wanted = self.wanted(users) if wanted is None else wanted
        found, (weights, votes) = np.zeros((len(wanted), count), np.int64), vote(wanted, _WEIGHTS)
        asking = np.flatnonzero((weights > 0).any(1))
        if len(self._keys) and len(asking):
            rows, facts = self._rows_of(view), users.facts
            most = _SCANNED // (_PLAIN_PART if self._sketcher.declared == UNDECLARED else 1)
            starts = facts["user"] ^ facts["ts"] // 1000 * most
            is_whole = len(view) >= len(self._keys)  # or else a rule bars some of the shortlist
            depth = max(min(compared, _SHORTLIST) if is_whole else _SHORTLIST, count + 1)
            lists = [self._shortlist(votes[at], rows, starts[at], most, depth) for at in asking]
            best = self._best(np.array(lists), wanted[asking], weights[asking], view, count)
            found[asking, : best.shape[1]] = best
        return found

    def catch_up(self) -> None:
        """Sketch the items that have changed. It takes time in proportion to the changes."""
        if not (self._changes.is_behind or len(self._waiting) or len(self._stale)):
            return
        listed, changed = self._catalogue.listed.used, self._changes.pop()
        changed = np.append(self._keys.used, listed) if changed is None else changed
        changed = changed[changed != 0]
        self._changes_left -= len(changed)
        redone = _REDONE
        if self._changes_left < 0 or self._sketcher.declared != self._catalogue.declared:
            sample = np.random.default_rng(0).choice(listed, min(len(listed), _SAMPLE), False)
            tokens = self._catalogue.tokens(sample[sample != 0])
            self._sketcher, self._traits = Sketcher(tokens, self._catalogue.declared), {}
            self._changes_left, redone = len(self._catalogue.listed) // 2, _SAMPLE
            self._stale = self._keys.used[self._keys.used != 0][::-1]
        changed = changed[numbered(changed).firsts]
        waiting = np.append(changed, self._waiting) if len(changed) else self._waiting
        due = np.append(self._stale[:redone], waiting[:_AT_ONCE])
        self._stale, self._waiting = self._stale[redone:], waiting[_AT_ONCE:]
        for start in range(0, len(due), _SAMPLE):
            self._sign(due[start : start + _SAMPLE])

    def _sketches(self, keys: Array) -> Array:
        return self._sketcher.of_items(self._catalogue.tokens(keys))

    def _of_traits(self, side: str, tokens: Ragged) -> Array | int:
        if not len(tokens.values):
            return 0
        if len(self._traits) > _KEPT_TRAITS:
            self._traits = {}
        keys = [hash((side, words)) for words in tokens.to_words()]
        if new := [row for row, key in enumerate(keys) if key not in self._traits]:
            made = signatures(self._sketcher.of_traits(side, take(tokens, np.array(new))))
            self._traits.update(zip((keys[row] for row in new), made, strict=True))
        return np.array([self._traits[key] for key in keys])

    def _sign(self, keys: Array) -> None:
        """An item that has no content, or is no longer listed, leaves."""
        keys = keys[numbered(keys).firsts]
        signed, rows = signatures(self._sketches(keys)), self._keys.rows(keys)
        has_content = signed.any(1)
        for row in rows[(rows >= 0) & ~has_content]:
            self._keys.drop(row)
        new = keys[(rows < 0) & has_content]
        if self._keys.untidy or len(self._keys.used) + len(new) > len(self._keys.keys):
            kept = np.flatnonzero(self._keys.used)
            self._store(np.append(self._keys.used[kept], new), self._halves[:, kept])
        else:
            for key in new.tolist():
                self._keys.add(key)
        halves = signed[has_content].reshape(-1, 2, HALF).swapaxes(0, 1)
        self._halves[:, self._keys.rows(keys[has_content])] = halves

    def _store(self, keys: Array, halves: Array) -> None:
        self._keys = KeyQueue(keys)
        self._halves = np.zeros((2, len(self._keys.keys) + 1, HALF), np.uint64)  # row -1 is empty
        self._halves[:, : halves.shape[1]] = halves

    def _rows_of(self, view: Allowed) -> Array | None:
        """Those of a view that few items pass, or None for all."""
        if len(view) > _SMALL_VIEW or 2 * len(view) > len(self._keys):
            return None
        rows = self._keys.rows(view.keys)
        return np.sort(rows[rows >= 0])

    def _shortlist(
        self, near: Array, rows: Array | None, start: int, most: int, count: int
    ) -> Array:
        """The `count` rows whose first half is nearest to `near`, the newest first."""
        size = len(self._keys.used)
        if rows is not None:
            own: Array = rows[nearest(self._halves[0, rows], near, count)]
            return own
        if size <= most:
            return nearest(self._halves[0, :size], near, count)
        half = most // 2
        firsts = size - half, min(max(start % size - half, 0), size - most)
        stretches = ((first, self._halves[0, first : first + half]) for first in firsts)
        return np.concatenate([first + nearest(own, near, count // 2) for first, own in stretches])

    def _best(self, rows: Array, wanted: Array, weights: Array, view: Allowed, count: int) -> Array:
        """For each row of `rows`, up to `count` keys of the view, the best first, and then 0."""
        order = by_closeness(self._halves, self._keys.keys, rows, wanted, weights)
        order.sort()
        keys = self._keys.keys.take(~order & LAST_ROW, mode="clip") * (order < 0)
        best = np.ascontiguousarray(keys[:, :count])
        if not view.holds(best[best != 0]).all():
            held = view.holds(keys.ravel()).reshape(keys.shape)
            best = np.take_along_axis(keys * held, np.argsort(~held, kind="stable")[:, :count], 1)
        return best
