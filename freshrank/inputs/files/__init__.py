"""Readers for flat logs, event logs and attribute files, as `docs/logs.md` describes them."""

from freshrank.inputs.files.attributes import read_attributes
from freshrank.inputs.files.event_log import EventLog
from freshrank.inputs.files.flat import FlatLog
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.reading import read_log

__all__ = ["EventLog", "FlatLog", "Log", "Source", "read_attributes", "read_log"]
