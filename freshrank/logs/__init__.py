"""Readers for flat logs and attribute files, as `docs/logs.md` describes them."""

from freshrank.logs.attributes import read_attributes
from freshrank.logs.flat import FlatLog, read_log

__all__ = ["FlatLog", "read_attributes", "read_log"]
