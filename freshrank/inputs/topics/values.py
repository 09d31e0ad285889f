"""Finds values in a mapped record, and converts them to those of a native message."""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from freshrank.config.paths import Path
from freshrank.config.sources import several
from freshrank.schema.decoding import (
    BadRecordError,
)

_MAX_DEPTH = 8


class Condition:
    """A table like `when`, which holds for a record in which each path has one of its values."""

    def __init__(self, wanted: dict[str, Any]) -> None:
        self._wanted = [(Path(path), set(map(as_word, several(wanted[path])))) for path in wanted]

    def holds(self, record: dict[str, object]) -> bool:
        return all(as_word(path.find(record)) in values for path, values in self._wanted)

    def can_judge(self, record: dict[str, object]) -> bool:
        return any(path.find(record) is not None for path, _ in self._wanted)


def compile_paths(paths: Any) -> Any:
    if isinstance(paths, dict):
        return {name: compile_paths(one) for name, one in paths.items()}
    return [Path(text) for text in several(paths)]


def find_first(paths: Any, record: dict[str, object]) -> object:
    """The value at the first path that has one."""
    if isinstance(paths, dict):
        found = {name: find_first(one, record) for name, one in paths.items()}
        return {name: value for name, value in found.items() if value is not None} or None
    for path in paths:
        # Avro fields often default to "" where JSON would leave them out.
        if (value := path.find(record)) is not None and value != "":
            return value
    return None


def as_word(value: object) -> str | None:
    """A variable can only say "1" or "true", so conditions compare as text."""
    if value is None or isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool | int) else None


def as_json(value: object) -> object:
    """Avro's logical types, as JSON would have them."""
    if value is None or isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, list):
        return [one if isinstance(one, list) else as_json(one) for one in value]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def as_attributes(value: object) -> object:
    if isinstance(value, list) and all(isinstance(one, dict) and "name" in one for one in value):
        value = {str(one["name"]): one.get("value") for one in value}
    return dict(_flattened(value, "", _MAX_DEPTH)) if isinstance(value, dict) else value


def with_features(items: list[object], features: object) -> list[object]:
    """The entries of a slate. `features` has those of each, or a list of values for each name."""
    if isinstance(features, dict):
        columns = {name: _one_each(own, len(items)) for name, own in features.items()}
        features = [
            {name: own[at] for name, own in columns.items() if own[at] is not None}
            for at in range(len(items))
        ]
    return [
        {"item": item, "features": as_attributes(own)} if own else item
        for item, own in zip(items, _one_each(features, len(items)), strict=True)
    ]


def _one_each(values: object, count: int) -> list[object]:
    if not isinstance(values, list) or len(values) != count:
        raise BadRecordError(f"`features` needs a list with an entry for each of the {count} items")
    return values


def _flattened(values: dict[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict) and depth:
            yield from _flattened(value, f"{prefix}{name}.", depth - 1)
        else:
            yield prefix + name, as_json(value)


def is_number(text: str) -> bool:
    return len(text) < 40 and text.isdecimal()


def as_milliseconds(value: object, per_second: int) -> object:
    if isinstance(value, datetime):
        return round(value.replace(tzinfo=value.tzinfo or UTC).timestamp() * 1000)
    if isinstance(value, str) and is_number(value.replace(".", "", 1)):
        value = Decimal(value)
    if isinstance(value, float | Decimal):
        if not abs(float(value)) < 1e30:
            raise BadRecordError(f"`ts` is {value}")
        return round(value * 1000 / per_second)
    return value * 1000 // per_second if type(value) is int else as_json(value)
