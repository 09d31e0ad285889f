"""Reads and writes the words and the blocks that `schema/content.py` puts among a row's tokens."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, kernel, loop
from freshrank.schema.content import (
    BLOCK,
    ENCODED,
    LANE_BITS,
    LANES,
    LENGTH_MASK,
    MAX_WIDTH,
    POWER_BIAS,
    POWER_SHIFT,
    ROOM,
)
from freshrank.schema.tokens import FIELD_MASK, VALUE_MASK, mix

_LANE_MASK, _SIGN = (1 << LANE_BITS) - 1, 1 << LANE_BITS - 1
_UNIT = 2.0**-11  # of an encoded lane
# An encoded header has its space's era here, so that a space that begins anew gets new weights.
_ERA_SHIFT, _ERA_MASK = 26, (1 << 13) - 1
# More words than this each count for less, or a description would act as its item's second id.
_CROWD, _DAMPING = 6, 0.75


class Blocks(NamedTuple):
    """The blocks among some rows' tokens, in order."""

    row: Array  # [blocks]
    at: Array  # [blocks] where its header is among the tokens
    header: Array  # [blocks]

    def raw(self, field: int) -> "Blocks":
        """Those of one attribute that have not yet been encoded."""
        own = self.header & (FIELD_MASK | ENCODED) == field
        return Blocks(self.row[own], self.at[own], self.header[own])


class Terms(NamedTuple):
    """Keys, each with how much of it a row has. Row i has `starts[i]` up to `starts[i + 1]`."""

    starts: Array
    keys: Array  # int64
    amounts: Array  # float32


@inlined
def _width(header: int) -> int:
    return min(header & LENGTH_MASK, MAX_WIDTH)


@inlined
def _lane(tokens: Array, at: int, lane: int) -> int:
    bits: int = tokens[at + 1 + lane // LANES] >> lane % LANES * LANE_BITS & _LANE_MASK
    return (bits ^ _SIGN) - _SIGN


@inlined
def _is_word(token: int) -> bool:
    return token < BLOCK


@kernel
def find_blocks(tokens: Ragged) -> Blocks:
    found, count = np.empty((3, len(tokens.values) // (ROOM // LANES)), np.int64), 0
    for row in range(len(tokens.starts) - 1):
        at = tokens.starts[row]
        while at < tokens.starts[row + 1]:
            header = tokens.values[at]
            if BLOCK <= header < 0:
                found[0, count], found[1, count], found[2, count] = row, at, header
                at += (ROOM + _width(header) + LANES - 1) // LANES
                count += 1
            at += 1
    return Blocks(found[0][:count], found[1][:count], found[2][:count])


@kernel
def read_vectors(tokens: Ragged, blocks: Blocks) -> tuple[Array, Array]:
    """[blocks, the widest] float32, and a hash of each. That of the words is their hashed sum."""
    values, widest = tokens.values, 0
    for header in blocks.header:
        widest = max(widest, _width(header) or MAX_WIDTH)
    vectors, keys = np.zeros((len(blocks.at), widest), np.float32), np.empty_like(blocks.at)
    for i, at in enumerate(blocks.at):
        header, key, first = values[at], 0, at
        unit = 2.0 ** ((header >> POWER_SHIFT & 2 * POWER_BIAS - 1) - float(POWER_BIAS))
        for lane in range(_width(header)):
            vectors[i, lane] = _lane(values, at, ROOM + lane) * unit
        for token in values[at : at + 1 + (ROOM + _width(header)) // LANES]:
            key = key * 31 + token
        key += _lane(values, at, ROOM + _width(header) - 1)
        if not _width(header):
            while first > tokens.starts[blocks.row[i]] and _is_word(values[first - 1]):
                first -= 1
        for word in values[first:at]:
            hashed, key = mix(0, word & VALUE_MASK), key * 31 + word
            vectors[i, hashed % MAX_WIDTH] += (1 - 2 * (hashed >> 62)) / math.sqrt(at - first)
        keys[i] = mix(0, key) >> 1 | 1 << 62
    return vectors, keys


@loop
def write_encoded(tokens: Array, blocks: Blocks, lanes: Array, eras: Array) -> None:
    """Put [blocks, ROOM + the widest] in place of the blocks' numbers."""
    for i, at in enumerate(blocks.at):
        count = ROOM + _width(tokens[at])
        tokens[at] |= ENCODED | (eras[i] & _ERA_MASK) << _ERA_SHIFT
        for first in range(0, count, LANES):
            token = BLOCK
            for lane in range(first, min(first + LANES, count)):
                number = round(min(max(lanes[i, lane] / _UNIT, 1 - _SIGN), _SIGN - 1))
                token |= (number & _LANE_MASK) << (lane - first) * LANE_BITS
            tokens[at + 1 + first // LANES] = token


@kernel
def lane_terms(tokens: Ragged, blocks: Blocks, first: int, stop: int) -> Terms:
    """Those lanes of each encoded block, where they are not 0."""
    starts, most = np.zeros(len(tokens.starts), np.int64), 0
    for header in blocks.header:
        most += min(stop, ROOM + _width(header)) - first
    keys, amounts, count = np.empty(most, np.int64), np.empty(most, np.float32), 0
    for i, at in enumerate(blocks.at):
        header, before = tokens.values[at], count
        name = header & (FIELD_MASK | _ERA_MASK << _ERA_SHIFT | LENGTH_MASK)
        for lane in range(first, min(stop, ROOM + _width(header)) if header & ENCODED else first):
            amounts[count] = _lane(tokens.values, at, lane) * _UNIT
            keys[count] = name | lane << POWER_SHIFT
            count += amounts[count] != 0
        starts[blocks.row[i] + 1] += count - before
    return Terms(np.cumsum(starts), keys[:count], amounts[:count])


@kernel
def token_terms(tokens: Ragged, words: bool, most: int) -> Terms:
    """Each row's first words, or else its first plain tokens."""
    rows, values = len(tokens.starts) - 1, tokens.values
    starts, count = np.zeros(rows + 1, np.int64), 0
    keys, amounts = np.empty(rows * most, np.int64), np.empty(rows * most, np.float32)
    for row in range(rows):
        for token in values[tokens.starts[row] : tokens.starts[row + 1]]:
            if count - starts[row] < most and (_is_word(token) if words else token >= 0):
                keys[count] = token
                count += 1
        first = starts[row]
        for end in range(first + 1, count + 1):  # each text by itself, or all the plain tokens
            if end == count or (words and (keys[end] ^ keys[first]) & FIELD_MASK):
                amounts[first:end] = min(_CROWD / (end - first), 1) ** _DAMPING
                first = end
        starts[row + 1] = count
    return Terms(starts, keys[:count], amounts[:count])
