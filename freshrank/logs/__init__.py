"""Readers for flat logs, event logs and attribute files, as `docs/logs.md` describes them."""

from freshrank.logs.attributes import read_attributes
from freshrank.logs.event_log import EventLog
from freshrank.logs.flat import FlatLog
from freshrank.logs.log import Log
from freshrank.logs.reading import read_log

__all__ = ["EventLog", "FlatLog", "Log", "read_attributes", "read_log"]
