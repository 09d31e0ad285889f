"""Sums up an item's categories, words and vectors in 512 numbers, whose cosines say what is alike.

It needs no labels and no model, so it knows an item from the moment that it is listed. The signs of
a sketch are its signature: two differ in a share of their bits that follows from their cosine
(Charikar, "Similarity Estimation Techniques from Rounding Algorithms", 2002).
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from freshrank.kernels.columns import Array, Ragged, length
from freshrank.kernels.jit import kernel
from freshrank.models.content.blocks import Terms, find_blocks, read_vectors, token_terms
from freshrank.schema.content import LENGTH_MASK, MAX_WIDTH, MAX_WORDS, WORD, field_of
from freshrank.schema.declared import Declared
from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK, mix

BITS = MAX_WIDTH
_CATEGORIES = 64  # of an item, the first
_RAREST = 1 / 200  # of the items; a value that is rarer still weighs no more
_LEAST_WEIGHT = 0.05


class Sketcher:
    """Makes sketches, by how common each value is in a sample of the items and by their means."""

    def __init__(self, sample: Ragged, declared: Declared) -> None:
        self.declared, self._names = declared, sorted(declared.vectors)
        self._size = max(length(sample), 1)
        keys = np.concatenate([[WORD], *(terms.keys for terms in _terms(sample))])
        self._keys, self._counts = np.unique(keys, return_counts=True)
        self._fields = np.unique(keys[(keys >= 0) & (keys < NUMBER)] & FIELD_MASK)[:_CATEGORIES]
        self._means: dict[tuple[str, int], Array] = {}
        for name, size, _, vectors in self._vectors("item", sample):
            lengths = np.linalg.norm(vectors, axis=1)
            sane = vectors[lengths <= 10 * np.median(lengths)]
            self._means[name, size] = sane.sum(0) / (len(sane) + 1)

    def of_items(self, tokens: Ragged) -> Array:
        """[items, BITS] float32 of length 1, or 0. Categories, words and vectors weigh alike."""
        sketches = np.zeros((length(tokens), BITS), np.float32)
        for terms in _terms(tokens):
            self._add_terms(sketches, terms, self._counts_of(terms.keys))
        for name, size, rows, vectors in self._vectors("item", tokens):
            self._add_vectors(sketches, rows, vectors - self._means.get((name, size), 0), name)
        return _unit(sketches)

    def of_traits(self, side: str, tokens: Ragged) -> Array:
        """The same for profiles or contexts: as an item that had their values, in any attribute."""
        sketches = np.zeros((length(tokens), BITS), np.float32)
        if not len(tokens.values):
            return sketches
        plain, words = _terms(tokens)
        self._add_terms(sketches, words, self._counts_of(words.keys))
        fields = np.append(self._fields, WORD)
        keys = (plain.keys[:, None] & (NUMBER | VALUE_MASK) | fields).ravel()
        counts = self._counts_of(keys)
        known = Terms(plain.starts * len(fields), keys, (counts > 0).astype(np.float32))
        self._add_terms(sketches, known, counts)
        for name, size, rows, vectors in self._vectors(side, tokens):
            if (mean := self._means.get((name, size))) is not None:
                # A mean of items' vectors shares their mean. A user tower's output does not.
                centred = vectors - mean
                is_nearer = np.square(centred).sum(1) < np.square(vectors).sum(1)
                vectors[is_nearer] = centred[is_nearer]
                self._add_vectors(sketches, rows, vectors, name)
        return _unit(sketches)

    def _counts_of(self, keys: Array) -> Array:
        at = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        counts: Array = self._counts[at] * (self._keys[at] == keys)
        return counts

    def _add_terms(self, sketches: Array, terms: Terms, counts: Array) -> None:
        rarity = -np.log(np.maximum(counts, 1) / self._size + _RAREST)
        weights = np.sqrt(terms.amounts) * rarity.clip(_LEAST_WEIGHT) * (terms.keys < NUMBER)
        _add_codes(sketches, terms._replace(amounts=weights.astype(np.float32)), _pieces())

    def _add_vectors(self, sketches: Array, rows: Array, vectors: Array, name: str) -> None:
        turned = _unit(vectors).astype(np.float32) @ _rotation()[: vectors.shape[1]]
        sketches[rows] += np.roll(turned, self._names.index(name), axis=1)

    def _vectors(self, side: str, tokens: Ragged) -> Iterator[tuple[str, int, Array, Array]]:
        """For each name and length: the rows that have such a vector, and those, as float64."""
        for name in self._names:
            own = find_blocks(tokens).raw(field_of(side, name))
            vectors, sizes = read_vectors(tokens, own)[0], own.header & LENGTH_MASK
            for size in set(sizes.tolist()):
                alike = sizes == size
                yield name, size, own.row[alike], vectors[alike, :size].astype(np.float64)


def signatures(sketches: Array) -> Array:
    """[rows, BITS / 64] uint64. That of an empty sketch is all zeros."""
    return np.packbits(sketches > 0, axis=1).view(np.uint64)


def _terms(tokens: Ragged) -> tuple[Terms, Terms]:
    """The plain tokens, and the words, which are the same word in any attribute."""
    words = token_terms(tokens, True, MAX_WORDS)
    anywhere = words._replace(keys=words.keys & ~FIELD_MASK)
    return token_terms(tokens, False, _CATEGORIES), anywhere


def _unit(vectors: Array) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(lengths, lengths, 1)[:, None]
    return vectors


@cache
def _rotation() -> Array:
    """It keeps every cosine, and spreads a short vector over all the bits."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((BITS, BITS), np.float32)).Q


@cache
def _pieces() -> Array:
    return np.random.default_rng(1).standard_normal((1024, 64), np.float32)


@kernel
def _add_codes(sketches: Array, terms: Terms, pieces: Array) -> None:
    """Add each row's terms, each as some random pieces.

    They have a length of about 1 in all, or less if they say less than one rare value does.
    """
    size = pieces.shape[1]
    for row, sketch in enumerate(sketches):
        first, last = terms.starts[row], terms.starts[row + 1]
        total = BITS * max(np.square(terms.amounts[first:last]).sum(), np.log(_RAREST) ** 2)
        for term in range(first, last):
            weight = np.float32(terms.amounts[term] / np.sqrt(total))
            for part in range(BITS // size if terms.amounts[term] else 0):
                piece, own = (
                    pieces[mix(terms.keys[term], part) % len(pieces)],
                    sketch[part * size :],
                )
                for i in range(size):
                    own[i] += weight * piece[i]
