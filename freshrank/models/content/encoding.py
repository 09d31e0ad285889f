"""Replaces the vectors among a batch's tokens by what their spaces make of them."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, length
from freshrank.kernels.tables import Table, prefixed
from freshrank.models.content.blocks import Blocks, find_blocks, read_vectors, write_encoded
from freshrank.models.content.space import TOPICS, Encoded, Space
from freshrank.schema.content import LENGTH_MASK, MAX_WIDTH, ROOM, WORDS, field_of
from freshrank.schema.declared import Declared
from freshrank.schema.features import Batch
from freshrank.schema.keys import key_of

_SIDES = "item", "user", "context"
_DOT_SHARE = 0.5  # so that a dot product starts with about the say of an equal value


class _Found(NamedTuple):
    blocks: Blocks
    lengths: Array  # [blocks]
    encoded: Encoded


class ContentEncoder:
    """Holds a `Space` for each side's words, and for each of its declared vectors.

    Tables go by the attribute's name, so declaring one or taking one back touches no other.
    """

    def __init__(self, declared: Declared) -> None:
        self._names = [WORDS] * bool(declared.texts) + sorted(declared.vectors)
        self._spaces = {
            (side, name): Space(f"{side}.{name}") for side in _SIDES for name in self._names
        }

    def encode(self, batch: Batch, is_sampled: Array) -> None:
        """In place and for good, since the spaces move on. They learn from the sampled rows."""
        of_items: dict[str, _Found] = {}
        columns = batch.attributes, batch.views.profile, batch.views.context
        for side, tokens in zip(_SIDES, columns, strict=True):
            blocks = find_blocks(tokens)
            for name in self._names if length(blocks) else ():
                if not length(own := blocks.raw(field_of(side, name))):
                    continue
                found = self._walk(self._spaces[side, name], tokens, own, is_sampled)
                dots = np.zeros((length(own), ROOM - TOPICS), np.float32)
                if name != WORDS and side == "item":
                    of_items[name] = found
                elif name != WORDS:
                    for other, item in of_items.items():
                        _add_dots(dots[:, key_of(other) % dots.shape[1]], found, item)
                lanes = np.hstack([found.encoded.topics, dots, found.encoded.white])
                write_encoded(tokens.values, own, lanes, found.encoded.era)

    def tables(self) -> dict[str, Table]:
        """A name is hashed, as it may hold anything, and parts of tables' names have meanings."""
        return {
            path: table
            for (side, name), space in self._spaces.items()
            for path, table in prefixed(f"content.{side}.{key_of(name):x}", space.tables()).items()
        }

    @staticmethod
    def _walk(space: Space, tokens: Ragged, blocks: Blocks, is_sampled: Array) -> _Found:
        vectors, keys = read_vectors(tokens, blocks)
        lengths = blocks.header & LENGTH_MASK
        lengths[lengths == 0] = MAX_WIDTH
        return _Found(blocks, lengths, space.walk(vectors, lengths, keys * is_sampled[blocks.row]))


def _add_dots(dots: Array, own: _Found, item: _Found) -> None:
    """Vectors of one length may come from one model, as a query's and a document's do."""
    _, left, right = np.intersect1d(own.blocks.row, item.blocks.row, True, return_indices=True)
    is_alike = own.lengths[left] == item.lengths[right]
    left, right = left[is_alike], right[is_alike]
    width = min(own.encoded.centred.shape[1], item.encoded.centred.shape[1])
    pair = own.encoded.centred[left, :width], item.encoded.centred[right, :width]
    dots[left] += _DOT_SHARE * np.einsum("ij,ij->i", *pair)
