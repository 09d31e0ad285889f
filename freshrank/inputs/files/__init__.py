"""Readers for logs, dumps of topics and attribute files, as `docs/logs.md` describes them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from freshrank.config import Settings
from freshrank.inputs.files.attributes import Described, read_attributes
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.reading import read_log
from freshrank.inputs.mapping.numbers import Number

__all__ = ["Files", "Log", "Number", "Source", "read_attributes", "read_files", "read_log"]


class Files(NamedTuple):
    """A log and its attributes, read and checked."""

    log: Log
    items: Described
    users: Described


def read_files(
    source: Source,
    items: Source | None,
    users: Source | None,
    settings: Settings,
    context: Sequence[str] = (),
    numbers: Sequence[Number] = (),
) -> Files:
    """An attribute file adds to the attributes that the log holds itself, and wins over them."""
    log = read_log(source, settings, context, numbers)

    def described(file: Source | None, key: Literal["item", "user"]) -> Described:
        own, removed = (
            (log.listing.items, log.listing.removed)
            if key == "item"
            else (log.listing.users, set())
        )
        if file is None:
            return Described(log.name, own, removed, [])
        given = read_attributes(file, key, settings)
        return (
            Described(given.name, {**own, **given}, removed | given.removed, given.warnings)
            if own or removed
            else given
        )

    return Files(log, described(items, "item"), described(users, "user"))
