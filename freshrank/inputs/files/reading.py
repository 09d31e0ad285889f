"""Reads a log, and tells by its columns which sort it is."""

from collections.abc import Sequence

from freshrank.config.logs import LogOptions
from freshrank.inputs.files.event_log import read_events
from freshrank.inputs.files.fields import refuse_totals
from freshrank.inputs.files.flat import read_flat
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.opening import read_table
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.heads import BUILT_IN, Heads


def read_log(
    source: Source,
    context: Sequence[str] = (),
    options: LogOptions | None = None,
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Log:
    """`context` names columns to use beside those called `context.*`; `heads`, what to read."""
    mapping = Mapping(options or LogOptions(), context, heads, declared)
    table = read_table(source, mapping.wanted())
    for name in list(table.columns)[:1]:
        refuse_totals(table, name)
    return read_events(table, mapping) if mapping.is_event_log(table) else read_flat(table, mapping)
