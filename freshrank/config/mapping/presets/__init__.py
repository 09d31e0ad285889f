"""Ready mappings for known formats. Each is a TOML file in this folder."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec

TopicFormat = Literal["metarank", "segment", "rudderstack", "personalize", "debezium", "mind"]
FileFormat = Literal[TopicFormat, "recbole", "kuairand", "movielens"]


class Preset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One format. Its events are described by `columns`, as in `[log]`, or else by `sources`."""

    marks: list[str] = []  # a file that has these columns is of this format
    is_tabular: bool = False
    columns: dict[str, str] = {}
    expected: dict[str, dict[str, Any]] = {}  # by the remedy, what every row must have
    sources: dict[str, Any] = {}
    optional: dict[str, dict[str, Any]] = {}  # sections for a file or a topic of their own
    words: str | None = None  # the path whose values `--type` gives a meaning
    has_named_kinds: bool = False  # whether a declared kind's name is its word
    if_declared: list[str] = []  # attributes that are of use only as text
    outcomes: list[str] = []  # known only after the item was shown
    headers: dict[str, list[str]] = {}  # of the log and of the items, for files that have none
    has_quotes: bool = True


@cache
def preset_named(name: str | None) -> Preset:
    if name is None:
        return Preset()
    file = "segment" if name == "rudderstack" else name  # it follows Segment's specification
    return msgspec.toml.decode(files(__name__).joinpath(f"{file}.toml").read_bytes(), type=Preset)
