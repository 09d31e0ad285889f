"""The files that `replay` and `send` are given."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from freshrank.cli.options import split_commas
from freshrank.cli.output import notes, printable
from freshrank.config.logs import LogOptions
from freshrank.inputs.doubts import doubts
from freshrank.inputs.files import EventLog, Log, read_attributes, read_log
from freshrank.messages import Attributes
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.heads import BUILT_IN, Heads


class Files(NamedTuple):
    """A log and its attributes, read and checked."""

    log: Log
    items: Mapping[str, Attributes]
    users: Mapping[str, Attributes]


def read_files(
    path: Path,
    items: Path | None,
    users: Path | None,
    context: list[str] | None,
    options: LogOptions | None = None,
    feedback_delay: str | None = None,
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Files:
    """`feedback_delay` is the flag, if it was given."""
    log = read_log(path, split_commas(context), options, heads, declared)
    files = Files(
        log,
        read_attributes(items, "item", options, declared) if items else {},
        read_attributes(users, "user", options, declared) if users else {},
    )
    for doubt in doubts(*files):
        notes.print(printable(doubt))
    if isinstance(log, EventLog) and feedback_delay:
        notes.print("--feedback-delay has no effect: this is an event log, with its own times.")
    return files
