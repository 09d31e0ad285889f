"""Compares signatures by the bits in which they differ. Each is held as two halves."""

import math
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, intrinsic, kernel, routine
from freshrank.models.content.sketches import BITS

HALF = BITS // 128  # words of a signature; a scan reads only the first half
LAST_ROW = (1 << 32) - 1
# A close vote on a bit may go either way, or the strongest of two voters would decide every bit.
_DITHER = np.linspace(-0.45, 0.45, BITS // 2)
# Cosines, by the bits that differ. Cubed, so that being close to one click beats being a little
# like all of them.
_CLOSENESS = np.cos(math.pi * np.arange(BITS + 1) / BITS).clip(0) ** 3


@kernel
def vote(wanted: Array, worth: Array) -> tuple[Array, Array]:
    """For [users, voters, words] signatures: their weights, which are their `worth` unless they are
    empty, and [users, HALF], the weighted vote on each bit of the first half."""
    weights, votes = np.zeros(wanted.shape[:2]), np.zeros((len(wanted), HALF), np.uint64)
    leads = np.empty((HALF, 64))
    for user, own in enumerate(wanted):
        leads[:] = strongest = 0.0
        for voter, weight in enumerate(worth):
            if _is_empty(own[voter]):
                continue
            weights[user, voter], strongest = weight, max(strongest, weight)
            for word in range(HALF):
                for bit in range(64):
                    is_set = own[voter, word] >> np.uint64(bit) & np.uint64(1)
                    leads[word, bit] += weight / 2 if is_set else -weight / 2
        for word in range(HALF):
            for bit in range(64):
                is_carried = leads[word, bit] > strongest * _DITHER[64 * word + bit]
                votes[user, word] |= np.uint64(is_carried) << np.uint64(bit)
    return weights, votes


@inlined
def _is_empty(signature: Array) -> bool:
    bits = np.uint64(0)
    for word in signature:
        bits |= word
    return not bits


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@routine
def _write_distances(words: Array, wanted: Array, distances: Array) -> None:
    """In how many bits each row differs. The rows are flattened: with a stride that is known
    when it is compiled, this takes vector instructions."""
    for row in range(len(distances)):
        differing = np.uint64(0)
        for word in range(HALF):
            differing += _count_ones(words[np.uint64(HALF * row + word)] ^ wanted[word])
        distances[row] = differing


@routine
def _limit_of(distances: Array, count: int) -> tuple[int, int]:
    """The least distance that `count` rows are within, and how many are nearer. It bisects,
    since counting takes vector instructions and a histogram does not."""
    low, limit, nearer = 0, 64 * HALF, 0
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
def nearest(halves: Array, wanted: Array, count: int) -> Array:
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
def by_closeness(halves: Array, keys: Array, rows: Array, wanted: Array, weights: Array) -> Array:
    """For each user's `rows`, words that sort by weighted closeness to their `wanted` signatures.

    The closest sort first, and of equals the last row. A word ends in LAST_ROW less its row. It is
    0 if that row has no key, or is not close at all.
    """
    order, size = np.zeros(rows.shape, np.int64), rows.shape[1]
    words, distances = np.empty((2, size * HALF), np.uint64), np.empty((2, size), np.int16)
    scores = np.empty(size, np.float32)
    bits = scores.view(np.int32)  # those of a positive float sort as it does
    for user, own in enumerate(rows):
        for half in range(2):
            for i, row in enumerate(own):
                for word in range(HALF):
                    words[half, HALF * i + word] = halves[half, row, word]
        scores[:] = 0
        for voter, weight in enumerate(weights[user]):
            if weight:
                for half in range(2):
                    _write_distances(
                        words[half], wanted[user, voter, half * HALF :], distances[half]
                    )
                for i in range(size):
                    scores[i] += weight * _CLOSENESS[np.uint64(distances[0, i] + distances[1, i])]
        for i, row in enumerate(own):
            if scores[i] > 0 and keys[row]:
                order[user, i] = LAST_ROW - row - (np.int64(bits[i]) << 32)
    return order
