"""JSON Lines: a record's value on each line, or the whole record as kcat and rpk dump it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from freshrank.config.mapping import Mapping
from freshrank.config.sources import Registry
from freshrank.inputs.files.text import Text
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.columns import encoded
from freshrank.inputs.mapping.faults import quoted
from freshrank.inputs.mapping.records import Event, EventBatch, Object, Unpacker
from freshrank.inputs.topics.payloads import Payloads

_OF_A_RECORD = {"topic", "partition", "offset"}
_OF_A_DUMP = _OF_A_RECORD | {"key", "payload", "value", "headers", "ts", "timestamp", "tstype"}
_OF_A_DUMP |= {"broker", "key_schema_id", "value_schema_id"}


@dataclass
class _Dumped:
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Any


def read_json_lines(text: Text, mapping: Mapping, registry: Registry) -> Iterator[Batch]:
    # Polars' own reader would coerce or refuse a column whose values differ in type.
    unpacker, decode = Unpacker(mapping, Payloads(registry)), msgspec.json.Decoder().decode
    for first, block in text.blocks(share=1 / 4):  # objects take several times their text's room
        events: list[Event] = []
        for number, line in enumerate(block.split(b"\n"), first):
            try:
                value = decode(line.removeprefix(b"\xef\xbb\xbf"))  # as in files that were joined
            except (msgspec.DecodeError, RecursionError) as error:
                if line.strip():
                    events.append(Event({}, number, error=_why_not_json(line.decode(), error)))
                continue
            if (
                type(value) is dict
                and "offset" in value
                and _OF_A_RECORD <= value.keys() <= _OF_A_DUMP
            ):
                events += _unpacked(value, number, unpacker)
            else:
                events += unpacker.events_in(value, number)
        yield EventBatch(events, mapping.is_tabular)


def _unpacked(dumped: Object, line: int, unpacker: Unpacker) -> list[Event]:
    headers = dumped.get("headers")
    if not isinstance(headers, list):
        headers = [*headers.items()] if isinstance(headers, dict) else []
    elif all(isinstance(one, dict) for one in headers):
        headers = [(one.get("key"), one.get("value")) for one in headers]
    else:  # names and values in turn
        headers = [*zip(headers[::2], headers[1::2], strict=False)]
    key, value = _raw(dumped.get("key")), _raw(dumped.get("payload", dumped.get("value")))
    record = _Dumped(str(dumped["topic"]), key, value, [(str(x), _raw(y)) for x, y in headers])
    stamp = dumped.get("ts", dumped.get("timestamp"))
    return unpacker.unpack(
        record, line, stamp if type(stamp) is int and 0 < stamp < 2**53 else None
    )


def _raw(value: Any) -> bytes | None:
    return None if value is None else (value if isinstance(value, str) else encoded(value)).encode()


def _why_not_json(line: str, error: Exception) -> str:
    fix = "write one whole JSON object on each line"
    if re.search(r"[:,\[] ?(?:NaN|-?Infinity)\b", line):  # as Python writes them
        fix = "JSON has no NaN or Infinity, so write null"
    return f"cannot read {quoted(line)} ({error}); {fix}"
