"""Readers for logs, dumps of topics and attribute files, as `docs/logs.md` describes them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from freshrank.config import Settings
from freshrank.inputs.files.attributes import Described, read_attributes, removed_from
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.reading import read_log
from freshrank.inputs.mapping.numbers import Number

__all__ = ["Files", "Log", "Number", "Source", "read_attributes", "read_files", "read_log"]
__all__ += ["removed_from"]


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
    own = log.listing
    return Files(
        log,
        _joined(Described(log.name, own.items, own.removed, []), items, "item", settings),
        _joined(Described(log.name, own.users, set(), []), users, "user", settings),
    )


def _joined(
    own: Described, file: Source | None, key: Literal["item", "user"], settings: Settings
) -> Described:
    if file is None:
        return own
    given = read_attributes(file, key, settings)
    if not own and not own.removed:
        return given
    kept = {name: own[name] for name in own if name not in given.removed}
    removed = own.removed.difference(given) | given.removed
    return Described(given.name, {**kept, **given}, removed, given.warnings)
