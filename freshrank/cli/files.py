"""The files that `replay` and `send` are given."""

from pathlib import Path
from typing import NamedTuple

from freshrank.cli.output import notes, printable
from freshrank.logs import FlatLog, read_attributes, read_log
from freshrank.messages import Attributes


class Files(NamedTuple):
    log: FlatLog
    items: dict[str, Attributes]
    users: dict[str, Attributes]


def read_files(
    log: Path, items: Path | None, users: Path | None, context: list[str] | None
) -> Files:
    flat = read_log(log, [name.strip() for names in context or [] for name in names.split(",")])
    if flat.unused:
        notes.print(
            f"Unused columns: {printable(', '.join(flat.unused))}. Name one with --context only "
            "if it is known before the item is shown."
        )
    return Files(
        flat,
        read_attributes(items, "item") if items else {},
        read_attributes(users, "user") if users else {},
    )
