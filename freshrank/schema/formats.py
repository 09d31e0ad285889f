"""The format versions of what is stored. Each rises alone, so that one change costs no other."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from freshrank.errors import FreshrankError


class Versioned(msgspec.Struct):
    """A stored message that states its format version."""

    format: int


Message = TypeVar("Message", bound=msgspec.Struct)
Fields = dict[str, Any]  # a message as MessagePack gives it, before it has a type


class Format(NamedTuple):
    """One family of stored data, and the version of it that this release writes."""

    name: str
    version: int

    def is_older(self, found: int, source: str) -> bool:
        """Whether data of that version needs `migration` first. Newer data is refused."""
        if found > self.version:
            raise FreshrankError(
                f"{source} has {self.name} in format {found}, and this freshrank reads up to "
                f"format {self.version}. A later release wrote it; upgrade this process."
            )
        return found < self.version

    def decode(
        self,
        raw: bytes | None,
        kind: type[Message],
        source: str,
        upgrade: Callable[[Fields], Fields] = dict,
    ) -> Message:
        """A stored MessagePack message, in today's format. An older one goes through `upgrade`."""
        raw = raw or b""
        try:
            if self.is_older(msgspec.msgpack.decode(raw, type=Versioned).format, source):
                fields = upgrade(msgspec.msgpack.decode(raw))
                raw = msgspec.msgpack.encode(fields | {"format": self.version})
            return msgspec.msgpack.decode(raw, type=kind)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FreshrankError(
                f"{source} holds a record that freshrank did not write ({error}); "
                "if it belongs to something else, choose another --prefix"
            ) from error


USERS = Format("users' state", 2)  # the changelog, and the stores that copy it
EXAMPLES = Format("examples", 2)
MODELS = Format("models", 2)  # checkpoints, and the versions on `models`
CONTROL = Format("reports and commands", 2)
