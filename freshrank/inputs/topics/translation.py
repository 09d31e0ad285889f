"""From a record of any source to the native messages that it stands for."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import msgspec
from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.config.sources import Mapping, Section, several
from freshrank.inputs.topics.payloads import Payloads
from freshrank.inputs.topics.values import (
    Condition,
    as_attributes,
    as_json,
    as_milliseconds,
    as_word,
    compile_paths,
    find_first,
    is_number,
    with_features,
)
from freshrank.messages import (
    MAX_MESSAGE_BYTES,
    Action,
    Feedback,
    Impression,
    ItemUpdate,
    UserUpdate,
)
from freshrank.schema.calls import Message
from freshrank.schema.declared import Declared
from freshrank.schema.decoding import (
    BadRecordError,
    Disliked,
    checked,
    decode_disliked,
    decode_event,
    decode_item,
    received_ms,
)
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.schema.heads import Heads
from freshrank.streams.kafka.names import Topics

_TYPES: dict[Section, type[Message]] = {
    "impressions": Impression,
    "clicks": Feedback,
    "dislikes": Feedback,
    "actions": Action,
    "items": ItemUpdate,
    "users": UserUpdate,
}
_KINDS: dict[Section, int] = {
    "impressions": IMPRESSION,
    "clicks": CLICK,
    "dislikes": DISLIKE,
    "actions": ACTION,
    "users": PROFILE,
}
_BUILT_IN_KINDS = {"clicks": "click", "dislikes": "dislike"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class Translated(NamedTuple):
    """A native message, and the topic that it is for. An event's `ts` is in epoch milliseconds,
    and settled against its Kafka timestamp."""

    section: Section
    message: Message
    encoded: bytes

    @classmethod
    def of(cls, section: Section, message: Message) -> Self:
        encoded = msgspec.json.encode(message)
        if len(encoded) > MAX_MESSAGE_BYTES:
            raise BadRecordError(
                f"the mapped message has {len(encoded)} bytes; the limit is {MAX_MESSAGE_BYTES}"
            )
        return cls(section, message, encoded)


class Translator:
    """Turns the records of the mapped topics, and of the deployment's own, into native messages."""

    def __init__(self, settings: Settings, own: Topics, unread: Collection[str] = ()) -> None:
        native = {getattr(own, section): section for section in _KINDS}
        self._native = {topic: section for topic, section in native.items() if topic not in unread}
        self._heads = heads = settings.heads
        self._declared = declared = settings.declared
        self._own_items = own.items
        self._payloads = Payloads(settings.registry)
        self._readers = [
            _Reader(mapping, heads, declared) for mapping in settings.sources.mappings(heads)
        ]
        self._mapped = {
            topic: [reader for reader in self._readers if topic in reader.mapping.topics]
            for topic in settings.sources.topics()
        }

    @property
    def topics(self) -> list[str]:
        """Those to route. Every process reads the native `items` for itself."""
        return [*self._native, *self._mapped]

    def translate(self, record: ConsumerRecord, now_ms: int) -> list[Translated]:
        """Nothing, if no section takes it. Raises `BadRecordError` for a dead letter."""
        received = received_ms(record.timestamp, now_ms)
        if section := self._native.get(record.topic):
            event = decode_event(_KINDS[section], record.key, record.value)
            return [Translated.of(section, checked(event, received, self._heads, self._declared))]
        if record.topic == self._own_items:
            return [Translated.of("items", decode_item(record.key, record.value, self._declared))]
        readers = self._mapped[record.topic]
        if record.value is None and not any(reader.needs_value for reader in readers):
            return [self._tombstone(readers[0].mapping.section, record)]
        fields = self._fields(record, readers)
        takers = [reader for reader in readers if reader.takes(fields)]
        # A click that comes without its watch time is still a click.
        takers = [reader for reader in takers if not reader.lacks_value(fields)] or takers
        taken = [reader.read(fields, received) for reader in takers]
        if not taken and not any(reader.can_judge(fields) for reader in readers):
            paths = ", ".join(f"`{path}`" for path in readers[0].mapping.when)
            raise BadRecordError(f"the record has no {paths} to tell its kind by")
        return taken

    def disliked(self, record: ConsumerRecord) -> list[Disliked]:
        """What a record that `translate` has refused must block all the same."""
        if (section := self._native.get(record.topic)) in ("dislikes", "actions"):
            return [named] if (named := decode_disliked(record.value, _KINDS[section])) else []
        readers = self._mapped.get(record.topic, [])
        if not any(reader.mapping.section in ("dislikes", "actions") for reader in readers):
            return []
        try:
            fields = self._fields(record, readers)
            return [reader.disliked(fields) for reader in readers if reader.dislikes(fields)]
        except (BadRecordError, msgspec.ValidationError):
            return []

    def never_found(self) -> Iterator[str]:
        """The configured paths that no record so far had a value at, though some were read."""
        for reader in self._readers:
            for name in sorted(reader.mapping.named - {"undo"}):
                if reader.missed[name] == reader.count > 0:
                    yield f"{reader.mapping.name}.{name}"

    def _fields(self, record: ConsumerRecord, readers: list["_Reader"]) -> dict[str, object]:
        fields, schema = self._payloads.value(record)
        if isinstance(fields, list):
            raise BadRecordError("the value is a list, not an object")
        fields["@schema"] = schema
        if record.headers:
            headers = ((name, value or b"") for name, value in record.headers)
            fields["@headers"] = {name: value.decode(errors="replace") for name, value in headers}
        if any(reader.needs_key for reader in readers):  # a key nobody asks for may be anything
            fields["@key"] = self._payloads.key(record)
        return fields

    def _tombstone(self, section: Section, record: ConsumerRecord) -> Translated:
        key = self._payloads.key(record)
        if isinstance(key, dict) and len(key) == 1:  # as Kafka Connect wraps a primary key
            (key,) = key.values()
        if isinstance(key, dict | list):
            raise BadRecordError("a tombstone's key must be one id")
        name = None if key is None else str(as_json(key)).encode()
        message = (
            decode_item(name, None) if section == "items" else decode_event(PROFILE, name, None)
        )
        return Translated.of(section, message)


class _Reader:
    """One section of `[sources]`."""

    def __init__(self, mapping: Mapping, heads: Heads, declared: Declared) -> None:
        self.mapping = mapping
        self.count = 0
        self.missed: Counter[str] = Counter()
        self.needs_value = bool(mapping.when) or mapping.section not in ("items", "users")
        self.needs_key = "'@key" in repr((mapping.when, mapping.undo_when, mapping.fields))
        self._heads, self._declared = heads, declared
        self._numeric = [head.name for head in heads if head.numeric]
        self._kind = mapping.kind or _BUILT_IN_KINDS.get(mapping.section)
        self._when, self._undo_when = Condition(mapping.when), Condition(mapping.undo_when)
        self._paths = {name: compile_paths(paths) for name, paths in mapping.fields.items()}
        if mapping.kind and mapping.kind not in self._numeric:
            self._paths.pop("value", None)

    def takes(self, record: dict[str, object]) -> bool:
        return self._when.holds(record)

    def can_judge(self, record: dict[str, object]) -> bool:
        return self._when.can_judge(record)

    def lacks_value(self, record: dict[str, object]) -> bool:
        if self.mapping.kind not in self._numeric or self._find("value", record) is not None:
            return False
        self.count += 1
        self.missed["value"] += 1
        return not self._is_undo(record)

    def dislikes(self, record: dict[str, object]) -> bool:
        kind = self._kind or self._find("type", record)
        return kind == "dislike" and self.takes(record) and self._is_undo(record) is False

    def read(self, record: dict[str, object], received: int) -> Translated:
        section, fields = self.mapping.section, {}
        self.count += 1
        for name, paths in self._paths.items():
            if (value := find_first(paths, record)) is None:
                self.missed[name] += 1
            else:
                fields[name] = self._converted(name, value)
        if (undo := self._is_undo(record)) is not False or section == "actions":
            section = "actions"
            fields |= {"undo": undo, "type": self._kind} if self._kind else {"undo": undo}
            if fields.get("value") == 0 and fields.get("type") not in self._numeric:
                del fields["value"]  # an Avro schema gives every kind the field
        try:
            self._attach_features(fields)
            message = checked(
                msgspec.convert(fields, _TYPES[section]), received, self._heads, self._declared
            )
        except (msgspec.ValidationError, BadRecordError) as error:
            raise BadRecordError(self._explained(str(error), fields)) from error
        return Translated.of(section, message)

    def disliked(self, record: dict[str, object]) -> Disliked:
        names = Disliked.__struct_fields__
        return msgspec.convert({n: as_json(self._find(n, record)) for n in names}, Disliked)

    def _attach_features(self, fields: dict[str, object]) -> None:
        if (features := fields.pop("features", None)) is None:
            return
        if isinstance(items := fields.get("items"), list):
            fields["items"] = with_features(items, features)
        elif "item" in fields:
            fields["items"] = with_features([fields.pop("item")], [features])

    def _find(self, name: str, record: dict[str, object]) -> object:
        return find_first(self._paths.get(name, ()), record)

    def _is_undo(self, record: dict[str, object]) -> object:
        """A flag that is neither true nor false is left as it is, to be refused."""
        if self.mapping.undo_when:
            return self._undo_when.holds(record)
        flag = self._find("undo", record)
        return flag is not None and _FLAGS.get(as_word(flag) or "", flag)

    def _converted(self, name: str, value: object) -> object:
        if name == "ts":
            return as_milliseconds(value, _PER_SECOND[self.mapping.ts_unit])
        if name in ("context", "attributes"):
            return as_attributes(value)
        if name == "value" and isinstance(value, str):
            return float(value) if is_number(value.replace(".", "", 1)) else value
        if name == "position":
            value = int(value) if isinstance(value, str) and is_number(value) else value
            return value - self.mapping.first_position if type(value) is int else value
        return as_json(value)

    def _explained(self, problem: str, found: dict[str, object]) -> str:
        """The problem is in freshrank's names, and the reader knows only their own."""
        section, fields = self.mapping.name, self.mapping.fields
        for name in ("user", "items", "item"):
            is_missing = name in fields and not found.keys() & {name, name.removesuffix("s")}
            if is_missing and (name == "user" or "items" not in found):
                paths = " or ".join(f"`{path}`" for path in several(fields[name]))
                return f"the record has no {paths} ({section}.{name})"
        if problem.endswith("needs a `value`") and "value" in fields:
            paths = " or ".join(f"`{path}`" for path in several(fields["value"]))
            return f"the record has no {paths} ({section}.value)"
        if problem.startswith("`ts`"):
            problem = problem.removesuffix("; send epoch milliseconds")
            return f"{problem}; check {section}.ts and ts_unit ({self.mapping.ts_unit})"
        return f"{problem}, as mapped by [{section}]"
