"""Finds listed items by their content: like one item, or like what a user clicks and says."""

import math
import weakref
from typing import Any, Protocol

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import intrinsic, kernel, routine
from freshrank.kernels.key_index import numbered
from freshrank.kernels.key_queue import KeyQueue
from freshrank.models.content.sketches import BITS, Sketcher, signatures
from freshrank.schema.features import CLICKS, DISLIKES, UserFeatures
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader

_HALF = BITS // 128  # words of a signature; a scan reads only the first half
_SAMPLE = 2048  # items, by which a `Sketcher` judges, and that are sketched together
_AT_ONCE = 1 << 17  # changed items that one call sketches; the rest wait for the next calls
_REDONE = 64  # items that a call sketches again, after the `Sketcher` has changed
_SCANNED = 1 << 17  # items for one user: the newest half, and a stretch of the others
_SHORTLIST = 1024  # of them are compared with each click
_SMALL_VIEW = 8192  # items; it is scanned alone
# What a user's latest clicks, latest dislikes, profile and context count for.
_CLICKS, _DISLIKES = 0.75 ** np.arange(8), np.full(2, -0.5)
_WEIGHTS = np.array([*_CLICKS, *_DISLIKES, 0.7, 1.0])
# A close vote on a bit may go either way, or the strongest of two voters would decide every bit.
_DITHER = np.linspace(-0.45, 0.45, BITS // 2)
# Cosines, by the bits that differ. Cubed, so that being close to one click beats being a little
# like all of them.
_CLOSENESS = np.cos(math.pi * np.arange(BITS + 1) / BITS).clip(0) ** 3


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
        self._changes_left = 0  # until the sketcher is made anew
        self._waiting = self._stale = none = np.zeros(0, np.int64)
        self._store(none, np.zeros((2, 0, _HALF), np.uint64))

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
        shortlist = self._shortlist(own[0, :_HALF], rows, 0, len(self._keys.used), count)
        keys = self._best(shortlist, own, np.ones(1), view, 4 * count + 1)
        keys = keys[keys != key][: 4 * count]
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
        keys = np.hstack(
            [history[:, CLICKS, : len(_CLICKS)], history[:, DISLIKES, : len(_DISLIKES)]]
        )
        own = self._keys.rows(keys.ravel()).reshape(keys.shape)
        sides = {"user": users.profile, "context": users.context}
        traits = [signatures(self._sketcher.of_traits(*side))[:, None] for side in sides.items()]
        return np.hstack([np.concatenate(self._halves[:, own], axis=2), *traits])

    def suited(
        self, users: UserFeatures, view: Allowed, count: int, wanted: Array | None = None
    ) -> Array:
        """[users, count] keys of the view, the best first, padded with 0."""
        wanted = self.wanted(users) if wanted is None else wanted
        found, weighing = np.zeros((len(wanted), count), np.int64), _WEIGHTS * wanted.any(2)
        if not len(self._keys) or weighing.max(initial=0) <= 0:
            return found
        rows, asking = self._rows_of(view), np.flatnonzero(weighing.max(1) > 0)
        for user, vote in zip(asking, _votes(wanted[asking], weighing[asking]), strict=True):
            facts = users.facts[user]
            start = int(facts["user"]) ^ int(facts["ts"]) // 1000 * _SCANNED
            shortlist = self._shortlist(vote, rows, start, _SCANNED, count)
            best = self._best(shortlist, wanted[user], weighing[user], view, count)
            found[user, : len(best)] = best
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
            self._sketcher = Sketcher(tokens, self._catalogue.declared)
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
        halves = signed[has_content].reshape(-1, 2, _HALF).swapaxes(0, 1)
        self._halves[:, self._keys.rows(keys[has_content])] = halves

    def _store(self, keys: Array, halves: Array) -> None:
        self._keys = KeyQueue(keys)
        self._halves = np.zeros((2, len(self._keys.keys) + 1, _HALF), np.uint64)  # row -1 is empty
        self._halves[:, : halves.shape[1]] = halves

    def _rows_of(self, view: Allowed) -> Array | None:
        """Those of a view that few items pass, or None for all."""
        if len(view) > _SMALL_VIEW or 2 * len(view) > len(self._keys):
            return None
        rows = self._keys.rows(view.keys)
        return np.sort(rows[rows >= 0])

    def _shortlist(
        self, vote: Array, rows: Array | None, start: int, most: int, count: int
    ) -> Array:
        """The rows whose first half is nearest to `vote`, the newest first."""
        count, size = max(_SHORTLIST, count + 1), len(self._keys.used)
        if rows is not None:
            own: Array = rows[_nearest(self._halves[0, rows], vote, count)]
            return own
        if size <= most:
            return _nearest(self._halves[0, :size], vote, count)
        half = most // 2
        firsts = size - half, min(max(start % size - half, 0), size - most)
        stretches = ((first, self._halves[0, first : first + half]) for first in firsts)
        return np.concatenate([first + _nearest(own, vote, count // 2) for first, own in stretches])

    def _best(self, rows: Array, wanted: Array, weights: Array, view: Allowed, count: int) -> Array:
        scores, keys = _scores(self._halves.take(rows, 1), wanted, weights), self._keys.keys[rows]
        # A positive float's bits sort as it does, and distinct integers need no stable sort.
        bits = scores.astype(np.float32).view(np.int32).astype(np.int64)
        order = np.sort((np.arange(len(rows)) - (bits << 32))[(scores > 0) & (keys != 0)])
        keys = keys[order & 0xFFFFFFFF]
        best: Array = keys[:count]
        return best if view.holds(best).all() else keys[view.holds(keys)][:count]


def _votes(wanted: Array, weights: Array) -> Array:
    """[users, _HALF]: for each bit of the first half, the weighted vote of a user's signatures."""
    bits = np.unpackbits(wanted[:, :, :_HALF].copy().view(np.uint8), axis=2)
    lead = (weights[:, None] @ bits)[:, 0] - weights.sum(1, keepdims=True) / 2
    return np.packbits(lead / weights.max(1, keepdims=True) > _DITHER, axis=1).view(np.uint64)


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@routine
def _write_distances(words: Array, wanted: Array, distances: Array) -> None:
    """In how many bits each row differs. The rows are flattened: with a stride that is known
    when it is compiled, this takes vector instructions."""
    for row in range(len(distances)):
        differing = np.uint64(0)
        for word in range(_HALF):
            differing += _count_ones(words[np.uint64(_HALF * row + word)] ^ wanted[word])
        distances[row] = differing


@routine
def _limit_of(distances: Array, count: int) -> tuple[int, int]:
    """The least distance that `count` rows are within, and how many are nearer. It bisects,
    since counting takes vector instructions and a histogram does not."""
    low, limit, nearer = 0, 64 * _HALF, 0
    while low < limit:
        middle, within = np.int16((low + limit) // 2), np.int32(0)
        for row in range(len(distances)):
            within = np.int32(within + (distances[row] <= middle))
        if within < count:
            low, nearer = int(middle) + 1, int(within)
        else:
            limit = int(middle)
    return limit, nearer


@kernel
def _nearest(halves: Array, wanted: Array, count: int) -> Array:
    """The `count` rows that differ in the fewest bits, the last first. Ties go to the later."""
    distances, rows = np.empty(len(halves), np.int16), np.empty(min(count, len(halves)), np.int64)
    _write_distances(halves.reshape(-1), wanted, distances)
    limit, nearer = _limit_of(distances, len(rows))
    found, ties = 0, len(rows) - nearer
    for row in range(len(halves) - 1, -1, -1):
        distance = distances[np.uint64(row)]
        if distance <= limit and (distance < limit or ties):
            rows[found], ties = row, ties - (distance == limit)
            found += 1
    return rows


@kernel
def _scores(halves: Array, wanted: Array, weights: Array) -> Array:
    """For each of [2, rows, _HALF], its weighted closeness to the `wanted` signatures."""
    scores, words = np.zeros(halves.shape[1]), halves.reshape(2, halves.shape[1] * _HALF)
    first, second = np.empty(len(scores), np.int16), np.empty(len(scores), np.int16)
    for at, weight in enumerate(weights):
        if weight:
            _write_distances(words[0], wanted[at], first)
            _write_distances(words[1], wanted[at][_HALF:], second)
            for row in range(len(scores)):
                scores[row] += weight * _CLOSENESS[np.uint64(first[row] + second[row])]
    return scores
