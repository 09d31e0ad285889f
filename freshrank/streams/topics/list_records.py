"""Reading the records of a topic of lists, and taking some of their entries out."""

from collections.abc import Sequence
from itertools import compress
from typing import Annotated

import msgspec

from freshrank.messages import MAX_SLATE

_Word = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]


class _Entry(msgspec.Struct, gc=False):
    item: str


class Outline(msgspec.Struct, gc=False):
    """A `Ranking` without its figures, which are most of the cost of reading one."""

    user: str
    items: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_SLATE)]
    model_version: _Word
    as_of: _Word
    arm: str | None = None
    external: bool = False


class _Verbatim(msgspec.Struct, omit_defaults=True, gc=False):
    user: str
    items: list[msgspec.Raw]
    model_version: int
    as_of: int
    arm: str | None = None


_OUTLINE, _VERBATIM = msgspec.json.Decoder(Outline), msgspec.json.Decoder(_Verbatim)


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
