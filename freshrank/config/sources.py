"""The `[sources]` and `[registry]` settings: where a team's events are, and what they look like."""

import re
from pathlib import Path as File
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from freshrank.config.mapping import Unit
from freshrank.config.mapping.conditions import condition_of
from freshrank.config.mapping.paths import check_path, several
from freshrank.config.mapping.presets import TopicFormat
from freshrank.schema.heads import BUILT_IN, Heads


def _check_paths(given: Any) -> Any:
    for one in given.values() if isinstance(given, dict) else (given,):
        if not several(one) or not all(isinstance(text, str) for text in several(one)):
            raise ValueError('give a path in quotes, as "viewer.id", or a list of them')
        for text in several(one):
            check_path(text)
    return given


def _check_flag(given: Any) -> Any:
    for one in several(given):
        _check_paths([*one] if isinstance(one, dict) and one else one)
        condition_of(one if isinstance(one, dict) else {})
    return given


def _check_condition(given: Any) -> Any:
    if not several(given) or not all(isinstance(one, dict) for one in several(given)):
        raise ValueError('give a table of paths and values, as { type = "click" }')
    return _check_flag(given)


def _check_topics(given: Any) -> Any:
    for name in several(given):
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise ValueError(f"{name!r} is not a topic's name; for several, give a list")
    return given


_Table = dict[str, Any]
_Paths = Annotated[str | tuple[str, ...], BeforeValidator(_check_paths)]
_Values = Annotated[str | tuple[str, ...] | _Table, BeforeValidator(_check_paths)]
_Condition = Annotated[_Table | tuple[_Table, ...], BeforeValidator(_check_condition)]
_Flag = Annotated[str | _Table | tuple[str | _Table, ...], BeforeValidator(_check_flag)]
_Topics = Annotated[str | tuple[str, ...], AfterValidator(_check_topics)]


class _Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True
    )


class _Source(_Strict):
    topic: _Topics | None = None
    """The topic to read, or a list of them."""
    when: _Condition | None = None
    """Take only the records with these values, as in `{ type = "rate", stars = ">= 4" }`."""
    preset: TopicFormat | None = None
    """A known format, for this section alone."""


class _Event(_Strict):
    user: _Paths | None = None
    """The path to the user's id, such as `viewer.id`."""
    ts: _Paths | None = None
    """The path to the event's time."""
    ts_unit: Unit | None = None
    """The unit of a numeric time: `s`, `ms`, `us` or `ns`. Unset, each number's size tells it."""
    ts_format: str | None = None
    """How a time is written if not in ISO 8601, as in `%d/%m/%Y %H:%M`."""
    id: _Paths | None = None
    """The path to the event's own id, which tells a resend."""


class Impressions(_Event, _Source):
    """`[sources.impressions]`: where the shown items are."""

    items: _Paths | None = None
    """The path to the ids shown, in order, such as `cards[].id`."""
    item: _Paths | None = None
    """The path to the one id shown, for a record that has no `items`."""
    position: _Paths | None = None
    """The path to that item's position."""
    first_position: Annotated[int, Field(ge=0, le=1)] | None = None
    """The number of the top position: 0 or 1. Unset, it is 0."""
    context: _Values | None = None
    """The path to an object, or a table of names and paths."""
    features: _Values | None = None
    """The same for each shown item's own features, such as `{ score = "cards[].score" }`."""
    propensity: _Paths | None = None
    """The path to each shown item's chance of its position, such as `cards[].p`, for `evaluate`."""


class Feedback(_Event, _Source):
    """`[sources.clicks]` or `[sources.dislikes]`: where that feedback is."""

    item: _Paths | None = None
    """The path to the item's id."""
    items: _Paths | None = None
    """Instead, the path to a list of ids, each of which gets this feedback."""
    impression: _Paths | None = None
    """The path to the id of the impression that it answers."""
    undo: _Flag | None = None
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
    removed: _Flag | None = None
    """The path to a flag that withdraws the item, or the values that do, as in `when`."""


class Users(_Source):
    """`[sources.users]`: where the users' attributes are."""

    user: _Paths | None = None
    """The path to the user's id."""
    attributes: _Values | None = None
    """The path to an object, or a table of names and paths."""


class Sources(_Event):
    """A team's own topics. A key given here holds for every section that lacks it."""

    topic: _Topics | None = None
    """A topic that holds several kinds of event. Like the keys above, it holds for each section
    below that does not set it."""
    preset: TopicFormat | None = None
    """Fills in the sections for a known format: `metarank`, `segment`, `rudderstack`,
    `personalize`, `debezium` or `mind`."""
    each: Annotated[str, BeforeValidator(_check_paths)] | None = None
    """The path to a list of events, for records that hold several."""
    impressions: Impressions | None = None
    clicks: Feedback | None = None
    dislikes: Feedback | None = None
    actions: Actions | None = None
    feedback: dict[str, Kind] = {}
    """A section for each declared kind of feedback, such as `[sources.feedback.like]`. It has the
    keys of `[sources.actions]`, but for `type`."""
    items: Items | None = None
    users: Users | None = None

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


class Registry(_Strict):
    """A Confluent-style Schema Registry, for sources in Avro, Protobuf or JSON Schema."""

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
