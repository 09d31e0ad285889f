"""The `[sources]` and `[registry]` settings: where a team's events are, and what they look like."""

import re
from pathlib import Path as File
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator

from freshrank.config.paths import Path
from freshrank.schema.heads import BUILT_IN, Heads

Section = Literal["impressions", "clicks", "dislikes", "actions", "items", "users"]
Unit = Literal["s", "ms", "us", "ns"]

_FIELDS: dict[Section, tuple[str, ...]] = {
    "impressions": ("user", "items", "item", "position", "ts", "id", "context"),
    "clicks": ("user", "item", "ts", "id", "impression"),
    "dislikes": ("user", "item", "ts", "id", "impression"),
    "actions": ("user", "item", "ts", "id", "impression", "type", "value", "undo"),
    "items": ("item", "attributes", "removed"),
    "users": ("user", "attributes"),
}

_VISIT = {"user": ("user", "session"), "ts": "timestamp"}
_METARANK: dict[Section, dict[str, Any]] = {
    "impressions": {
        **_VISIT,
        "when": {"event": "ranking"},
        "items": "items[].id",
        "features": "items[].fields",
        "context": "fields",
    },
    "clicks": {
        **_VISIT,
        "when": {"event": "interaction", "type": "click"},
        "impression": "ranking",
    },
    "dislikes": {
        **_VISIT,
        "when": {"event": "interaction", "type": "dislike"},
        "impression": "ranking",
    },
    "items": {"when": {"event": "item"}, "attributes": "fields"},
    "users": {"when": {"event": "user"}, "attributes": "fields"},
}


def several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _check_paths(given: Any) -> Any:
    for one in given.values() if isinstance(given, dict) else (given,):
        if one == ():
            raise ValueError("an empty list names no field")
        for text in several(one):
            Path(text)
    return given


def _check_topics(given: Any) -> Any:
    for name in several(given):
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise ValueError(f"{name!r} is not a topic's name; for several, give a list")
    return given


_Scalar = str | bool | int
_Paths = Annotated[str | tuple[str, ...], AfterValidator(_check_paths)]
_Values = Annotated[str | dict[str, str | tuple[str, ...]], AfterValidator(_check_paths)]
_Condition = dict[str, _Scalar | tuple[_Scalar, ...]]
_Topics = Annotated[str | tuple[str, ...], AfterValidator(_check_topics)]


class _Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True
    )


class _Source(_Strict):
    topic: _Topics | None = None
    """The topic to read, or a list of them."""
    when: _Condition | None = None
    """Take only the records with these values, as in `{ type = "click" }`."""


class _Event(_Strict):
    user: _Paths | None = None
    """The path to the user's id, such as `viewer.id`."""
    ts: _Paths | None = None
    """The path to the event's time."""
    ts_unit: Unit | None = None
    """The unit of a numeric time: `s`, `ms`, `us` or `ns`. Unset, it is `ms`."""
    id: _Paths | None = None
    """The path to the event's own id, which tells a resend."""


class Impressions(_Event, _Source):
    """`[sources.impressions]`: where the shown items are."""

    items: _Paths | None = None
    """The path to the ids shown, in order, such as `cards[].id`."""
    item: _Paths | None = None
    """Instead, the path to the one id shown."""
    position: _Paths | None = None
    """The path to that item's position."""
    first_position: Annotated[int, Field(ge=0, le=1)] | None = None
    """The number of the top position: 0 or 1. Unset, it is 0."""
    context: _Values | None = None
    """The path to an object, or a table of names and paths."""
    features: _Values | None = None
    """The same for each shown item's own features, such as `{ score = "cards[].score" }`."""


class Feedback(_Event, _Source):
    """`[sources.clicks]` or `[sources.dislikes]`: where that feedback is."""

    item: _Paths | None = None
    """The path to the item's id."""
    impression: _Paths | None = None
    """The path to the id of the impression that it answers."""
    undo: _Condition | _Paths | None = None
    """The path to a flag that takes the feedback back, or the values that do, as in `when`."""


class Kind(Feedback):
    """`[sources.feedback.NAME]`: where the feedback of one declared kind is."""

    value: _Paths | None = None
    """The path to the number, for a numeric kind."""


class Actions(Kind):
    """`[sources.actions]`: records that each name their kind of feedback."""

    type: _Paths | None = None
    """The path to the name of the kind."""


class Items(_Source):
    """`[sources.items]`: where the items' attributes are."""

    item: _Paths | None = None
    """The path to the item's id."""
    attributes: _Values | None = None
    """The path to an object, or a table of names and paths."""
    removed: _Paths | None = None
    """The path to a flag that withdraws the item."""


class Users(_Source):
    """`[sources.users]`: where the users' attributes are."""

    user: _Paths | None = None
    """The path to the user's id."""
    attributes: _Values | None = None
    """The path to an object, or a table of names and paths."""


class Mapping(NamedTuple):
    """One section, with the preset, the shared keys and the defaults filled in."""

    section: Section
    topics: tuple[str, ...]
    when: dict[str, Any]
    fields: dict[str, Any]  # by freshrank's name, paths or a table of them
    named: frozenset[str]  # the fields whose paths the user gave
    ts_unit: Unit = "ms"
    first_position: int = 0
    kind: str | None = None  # of all its feedback, for `[sources.feedback.NAME]`
    undo_when: dict[str, Any] = {}  # noqa: RUF012

    @property
    def name(self) -> str:
        """As the settings spell it."""
        return f"sources.feedback.{self.kind}" if self.kind else f"sources.{self.section}"


class Sources(_Event):
    """A team's own topics. A key given here holds for every section that lacks it."""

    topic: _Topics | None = None
    """A topic that holds several kinds of event. Like the keys above, it holds for each section
    below that does not set it."""
    preset: Literal["metarank"] | None = None
    """Fills in every section for a known format: `metarank`."""
    impressions: Impressions | None = None
    clicks: Feedback | None = None
    dislikes: Feedback | None = None
    actions: Actions | None = None
    feedback: dict[str, Kind] = {}
    """A section for each declared kind of feedback, such as `[sources.feedback.like]`. It has the
    keys of `[sources.actions]`, but for `type`."""
    items: Items | None = None
    users: Users | None = None

    def mappings(self, heads: Heads = BUILT_IN) -> list[Mapping]:
        """A preset maps the binary kinds among `heads` by their names."""
        presets = _METARANK if self.preset else {}
        sections = [name for name in _FIELDS if name in presets or getattr(self, name)]
        kinds = set(self.feedback)
        if self.preset and not self.actions:
            kinds |= {head.name for head in heads if head not in BUILT_IN and not head.numeric}
        return [
            *(self._mapping(name, getattr(self, name), presets.get(name, {})) for name in sections),
            *(self._kind_mapping(name) for name in sorted(kinds)),
        ]

    def topics(self) -> list[str]:
        return sorted({topic for mapping in self.mappings() for topic in mapping.topics})

    def yields_actions(self, heads: Heads) -> bool:
        """Whether any mapped record can become an action, as an undo does too."""
        mappings = self.mappings(heads)
        return any(m.section == "actions" or m.undo_when or "undo" in m.named for m in mappings)

    def check_kinds(self, heads: Heads) -> None:
        declared = {head.name: head for head in heads if head not in BUILT_IN}
        for name, section in self.feedback.items():
            if name in (head.name for head in BUILT_IN):
                raise ValueError(f"sources.feedback.{name} belongs in [sources.{name}s]")
            if name not in declared:
                raise ValueError(f"sources.feedback.{name} needs the table [feedback.{name}]")
            if section.value and not declared[name].numeric:
                raise ValueError(
                    f"sources.feedback.{name} has a value; set value = true under [feedback.{name}]"
                )

    def _kind_mapping(self, kind: str) -> Mapping:
        preset = _METARANK["clicks"] | {"when": {"event": "interaction", "type": kind}}
        mapping = self._mapping("actions", self.feedback.get(kind), preset if self.preset else {})
        mapping.fields.pop("type", None)
        return mapping._replace(kind=kind)

    def _mapping(self, section: Section, own: BaseModel | None, preset: dict[str, Any]) -> Mapping:
        given = self.model_dump(include={"topic", *_Event.model_fields}, exclude_none=True)
        given |= own.model_dump(exclude_none=True) if own else {}
        undo_when = given.pop("undo") if isinstance(given.get("undo"), dict) else {}
        keys = preset | given
        fields = {
            name: keys[name] for name in (*_FIELDS[section], "undo", "features") if name in keys
        }
        # `item = "id"` must not leave `id` to be read as the event's own id as well.
        taken = {path for paths in fields.values() for path in several(paths) if type(path) is str}
        if "item" in given:
            fields.pop("items", None)
        if given.keys() & {"item", "items"} and "features" not in given:
            fields.pop("features", None)  # a preset's belong to its own items
        if fields.keys() & {"item", "items"}:
            taken |= {"item", "items"}
        when = preset.get("when", {}) | given.get("when", {})
        for path in when.keys() & undo_when.keys():  # "unlike" need not be listed twice
            when[path] = (*several(when[path]), *several(undo_when[path]))
        return Mapping(
            section,
            several(keys.get("topic", ())),
            when,
            {name: name for name in _FIELDS[section] if name not in taken} | fields,
            frozenset(fields.keys() & given.keys()),
            keys.get("ts_unit", "ms"),
            keys.get("first_position", 0),
            undo_when=undo_when,
        )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        mappings = self.mappings()
        if not mappings and self.model_dump(exclude_defaults=True):
            raise ValueError("add a section such as [sources.impressions], or a preset")
        if self.impressions and self.impressions.item and self.impressions.items:
            raise ValueError("impressions has both item and items; keep one")
        for mapping in mappings:
            if not mapping.topics:
                raise ValueError(f"{_short(mapping)} needs a topic")
            for path in mapping.when | mapping.undo_when:
                Path(path)
            for other in mappings:
                shared = other is not mapping and set(other.topics) & set(mapping.topics)
                if shared and mapping.when == other.when and not _may_share(mapping, other):
                    raise ValueError(
                        f"{_short(mapping)} and {_short(other)} would take the same records of "
                        f'{min(shared)}; tell them apart, as in when = {{ type = "click" }}'
                    )
        return self


def _short(mapping: Mapping) -> str:
    return mapping.name.removeprefix("sources.")


def _may_share(*mappings: Mapping) -> bool:
    """A click may carry its watch time, and a purchase count as a click too."""
    return any(one.kind and (one.when or "value" in one.named) for one in mappings)


class Registry(_Strict):
    """A Confluent-style Schema Registry, for sources in Avro."""

    url: str | None = None
    """Its address, such as `https://registry:8081`."""
    username: str | None = None
    """The user, for HTTP basic authentication."""
    password: SecretStr | None = None
    """The user's password. Prefer `FRESHRANK_REGISTRY__PASSWORD`."""
    ca_file: File | None = None
    """The CAs to trust, as PEM. Unset, the public ones are trusted."""
    cert_file: File | None = None
    """A client certificate followed by its key, as PEM."""
    allow_plaintext_password: bool = False
    """Send the password even though `url` is not `https`."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.url is None:
            if self.model_dump(exclude_defaults=True):
                raise ValueError("the other keys need a url")
            return self
        if "@" in self.url:
            raise ValueError("url is logged, so it must hold no login; set username and password")
        # The client takes a list of addresses, and sends the password to any of them.
        schemes = {urlsplit(url.strip()).scheme for url in self.url.split(",")}
        if not schemes <= {"http", "https"}:
            raise ValueError("url must begin with https:// or http://")
        if bool(self.username) != bool(self.password):
            raise ValueError("set both username and password, or neither")
        if self.password and "http" in schemes and not self.allow_plaintext_password:
            raise ValueError(
                "the password would travel in the clear; use https, or set allow_plaintext_password"
            )
        return self
