"""Records of the `scores` topic as columns, and lists with some of their entries taken out."""

from collections.abc import Sequence
from itertools import compress
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.messages import MAX_SLATE, Ranking
from freshrank.schema.events import keys_of
from freshrank.state.published import LIST

_Word = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]


class _Entry(msgspec.Struct, gc=False):
    item: str


class Outline(msgspec.Struct, gc=False):
    """A `Ranking` without its figures, which are most of the cost of reading one."""

    user: str
    items: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_SLATE)]
    model_version: _Word
    as_of: _Word


class _Verbatim(msgspec.Struct, gc=False):
    user: str
    items: list[msgspec.Raw]
    model_version: int
    as_of: int


_OUTLINE, _VERBATIM = msgspec.json.Decoder(Outline), msgspec.json.Decoder(_Verbatim)


class Listed(NamedTuple):
    """The published lists of distinct users, as columns."""

    users: Array  # [lists] keys
    lists: Array  # [lists] LIST
    items: Ragged  # a row of keys for each list

    @staticmethod
    def of(lists: Sequence[Ranking | Outline], offsets: Sequence[int]) -> "Listed":
        rows = np.zeros(len(lists), LIST)
        rows["offset"] = offsets
        rows["version"] = [one.model_version for one in lists]
        rows["as_of"] = [one.as_of for one in lists]
        sizes = np.array([len(one.items) for one in lists], np.int64)
        items = keys_of([entry.item for one in lists for entry in one.items])
        return Listed(keys_of([one.user for one in lists]), rows, Ragged.sized(sizes, items))


def outline(key: bytes, value: bytes | None) -> Outline | None:
    """None for a tombstone, and for whatever else is not this key's list."""
    try:
        found = _OUTLINE.decode(value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return found if found.user.encode() == key else None


def with_only(value: bytes, kept: Sequence[bool]) -> bytes:
    """The list in `value`, whose kept entries stay as they were written."""
    whole = _VERBATIM.decode(value)
    whole.items = list(compress(whole.items, kept))
    return msgspec.json.encode(whole)


def count_by_row(items: Ragged, marked: Array) -> Array:
    """How many of each row's values are marked."""
    return np.diff(np.append(0, np.cumsum(marked))[items.starts])
