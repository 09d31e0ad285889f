"""The version of everything stored: user records, checkpoints and internal messages."""

from typing import TypeVar

import msgspec

from freshrank.errors import FreshrankError

FORMAT = 1

Message = TypeVar("Message")


class Versioned(msgspec.Struct):
    format: int


def check_format(found: int, source: str) -> None:
    if found != FORMAT:
        raise FreshrankError(
            f"{source} has format {found}, and this freshrank reads format {FORMAT}; upgrade it"
        )


def decode(raw: bytes | None, kind: type[Message], source: str) -> Message:
    """A stored MessagePack message. Its format is checked before the rest is looked at."""
    try:
        check_format(msgspec.msgpack.decode(raw or b"", type=Versioned).format, source)
        return msgspec.msgpack.decode(raw or b"", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FreshrankError(
            f"{source} holds a record that freshrank did not write ({error}); "
            "if it belongs to something else, choose another --prefix"
        ) from error
