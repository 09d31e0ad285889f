"""A mapping: which records are which events, and where their fields are.

`[sources]`, `[log]`, their flags and the presets are ways to write one. `inputs.mapping` reads
files and topics by it.
"""

from itertools import chain
from typing import Any, Literal, NamedTuple

from freshrank.config.mapping.conditions import ALWAYS, Condition, Term, condition_of
from freshrank.config.mapping.paths import several

Role = Literal["impressions", "feedback", "items", "users"]
Unit = Literal["s", "ms", "us", "ns"]
Paths = tuple[str, ...]  # the first that has a value counts
Values = tuple[tuple[str, Paths], ...]  # by name; under "", an object whose fields all count

KEY, TOPIC, WHOLE = "@key", "@topic", "@value"
_FIELDS: Paths = ("user", "item", "items", "position", "ts", "id", "impression", "type", "value")
_FIELDS += ("propensity",)  # which only `evaluate` reads


class Section(NamedTuple):
    """How one kind of event is found in a record. A record can belong to several sections."""

    name: str  # as the settings spell it
    role: Role
    fields: dict[str, Paths]
    when: Condition = ALWAYS
    kind: str | None = None  # of its feedback, unless the field `type` names that
    values: Values = ()  # context or attributes
    features: Values = ()
    retracts: Condition = ()  # an undo, or a removal
    listed: Condition = ALWAYS  # an item that fails this is removed too
    named: frozenset[str] = frozenset()  # the keys that the user wrote
    asked: tuple[Term, ...] = ()  # the terms that the user wrote, which should match something
    topics: tuple[str, ...] = ()
    ts_unit: Unit | None = None
    ts_format: str | None = None
    first_position: int = 0

    @property
    def paths(self) -> list[str]:
        """All but those to a whole object."""
        named = (paths for name, paths in (*self.values, *self.features) if name)
        terms = (term for table in self.when + self.retracts + self.listed for term in table)
        return [*chain(*self.fields.values(), *named), *(term.path for term in terms)]

    def setting(self, key: str) -> str:
        """The full name of one of its keys, for a message. Those of `[log]` have none."""
        return self.name and f"{self.name}.{key}"


class Mapping(NamedTuple):
    """The sections that read one file, or a deployment's mapped topics.

    A mapping that `is_tabular` describes a table: case means nothing in names and words, `|`
    separates values, and a bad cell stops a file. Any other describes a topic, where a bad record
    is a dead letter.
    """

    sections: tuple[Section, ...] = ()
    is_tabular: bool = False
    is_flat: bool = False  # each record is one shown item, with its labels
    each: str | None = None  # the path to a list of events in one record
    expected: tuple[tuple[Condition, str], ...] = ()  # of every record, with the remedy
    columns: tuple[tuple[str, Paths], ...] = ()  # that a file must have, by field
    header: tuple[str, ...] = ()  # for a file that has none
    has_quotes: bool = True

    @property
    def topics(self) -> list[str]:
        return sorted({topic for section in self.sections for topic in section.topics})

    @property
    def yields_actions(self) -> bool:
        """Whether any record can become an action, as an undo does too."""
        feedback = (one for one in self.sections if one.role == "feedback")
        return any(one.retracts or one.kind not in ("click", "dislike") for one in feedback)

    def has(self, role: Role) -> bool:
        return any(section.role == role for section in self.sections)

    def is_alone(self, section: Section) -> bool:
        """Whether no other section reads any of its topics."""
        own = set(section.topics or [""])
        return not any(own & {*(x.topics or [""])} for x in self.sections if x is not section)

    def with_each(self, **changes: Any) -> "Mapping":
        return self._replace(sections=tuple(one._replace(**changes) for one in self.sections))

    def of_topic(self, topic: str) -> "Mapping":
        return self._replace(sections=tuple(s for s in self.sections if topic in s.topics))


def section_of(name: str, role: Role, keys: dict[str, Any], **more: Any) -> Section:
    """From keys as `[sources]` has them, with nothing left to fill in."""
    flag = keys.get("undo", keys.get("removed", ()))
    return Section(
        name,
        role,
        {field: several(keys[field]) for field in _FIELDS if field in keys},
        condition_of(*several(keys.get("when", {}))),
        values=_values(keys.get("context", keys.get("attributes", {}))),
        features=_values(keys.get("features", {})),
        retracts=condition_of(*(x if isinstance(x, dict) else {x: True} for x in several(flag))),
        topics=several(keys.get("topic", ())),
        **{key: keys[key] for key in ("ts_unit", "ts_format", "first_position") if key in keys},
        **more,
    )


def _values(given: Any) -> Values:
    table = given if isinstance(given, dict) else {"": given}
    return tuple((name, several(paths)) for name, paths in table.items())
