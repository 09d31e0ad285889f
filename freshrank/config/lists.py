"""The `[lists]` and `[surfaces.NAME]` settings: the rules that a list must keep."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat

from freshrank.config.durations import Duration, Span
from freshrank.config.feedback import FeedbackKind, check_kinds, check_objective
from freshrank.errors import RuleError
from freshrank.messages import DAY_MS, Attributes
from freshrank.rules.tree import PUBLISHED, Condition, fields_of, ordered_fields
from freshrank.schema.declared import Declared
from freshrank.schema.heads import Heads
from freshrank.schema.spelling import normal_name

DEFAULT_SURFACE = "default"
MAX_SURFACES = 16
MAX_CAPPED = 8  # attributes in one `max_per`
CLICKED_FOR = Duration(30 * DAY_MS)
REPEATS_FOR = Duration(7 * DAY_MS)


def condition_of(where: str | None) -> Condition:
    if where is None:
        return True

    from freshrank.rules.parsing import parse  # sqlglot takes a sixth of a second to import

    return parse(where)


def check_readable(names: Iterable[str], declared: Declared) -> None:
    if unreadable := sorted(filter(declared.holds, names)):
        raise RuleError(
            f"`{unreadable[0]}` is declared under [attributes] as text or a vector, which no rule "
            "can read; send what the rule needs as an attribute of its own"
        )


def _valid(where: str | None) -> str | None:
    where = (where or "").strip() or None  # so that an empty variable switches a file's rule off
    condition_of(where)
    return where


def _by_name(caps: dict[str, int]) -> dict[str, int]:
    named = {normal_name(name).removeprefix("item."): most for name, most in caps.items()}
    if len(named) < len(caps):
        raise ValueError("names an attribute twice; case means nothing in a name")
    if any(name.startswith(("user.", "context.")) for name in named):
        raise ValueError("limits only items' attributes, as in { author = 2 }")
    return named


def _not_zero(span: Duration | None) -> Duration | None:
    if span == 0:
        raise ValueError("must be at least 1ms")
    return span


class Rules(BaseModel):
    """What every list of one surface must keep to."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, use_attribute_docstrings=True
    )

    where: Annotated[str | None, AfterValidator(_valid)] = None
    """A condition in SQL over `item.*`, `user.*` and `context.*`. A missing value fails it."""
    max_age: Annotated[Span | None, AfterValidator(_not_zero)] = None
    """How old an item may be, from its `published` attribute or else from when it was first listed
    or shown."""
    max_per: Annotated[
        dict[str, Annotated[int, Field(gt=0, le=1000)]],
        Field(max_length=MAX_CAPPED),
        AfterValidator(_by_name),
    ] = {}
    """The most items of a list that may share a value of an attribute, as `{ author = 2 }`."""
    max_repeats: Annotated[int, Field(gt=0)] | None = None
    """An item that a user was shown this often, and has not clicked, is left out. With 1, nothing
    that was passed over comes again."""
    repeats_for: Annotated[Span, AfterValidator(_not_zero)] = REPEATS_FOR
    """How long after its last showing such an item is left out."""
    clicked_for: Span | None = None
    """How long a clicked item is left out. Unset, that is `30d`, but `/rank` keeps it. With `0s`
    it may return at once."""

    @property
    def reads_user(self) -> bool:
        """Whether `where` names anything of the user or of their context."""
        return any(field.side != "item" for field in fields_of(condition_of(self.where)))

    @property
    def item_fields(self) -> set[str]:
        """The attributes of items that these rules read."""
        named = {one.name for one in fields_of(condition_of(self.where)) if one.side == "item"}
        return named | set(self.max_per) | ({PUBLISHED} if self.max_age else set())

    @property
    def ordered_item_fields(self) -> set[str]:
        """Those of them that must hold a number, a truth or a time."""
        named = {one.name for one in ordered_fields(condition_of(self.where)) if one.side == "item"}
        return named | ({PUBLISHED} if self.max_age else set())


class Surface(Rules):
    """One place where lists are shown, such as a home page or a rail of related items."""

    context: Attributes = {}
    """Attributes of the place, as its impressions give them. They override the user's latest."""
    objective: dict[str, FiniteFloat] = {}
    """As `[objective]`, which applies if this is left out."""
    top_k: Annotated[int, Field(ge=0, le=1000)] = 0
    """The items in a list. The top-level `top_k` applies if this is left out."""
    publish: bool = True
    """Whether its lists go to the topic `scores-NAME`. Otherwise it is served over HTTP alone."""


def resolved(
    lists: Rules, surfaces: Mapping[str, Surface], top_k: int, objective: dict[str, float]
) -> dict[str, Surface]:
    """Every surface by name, the default first, with the size and objective that apply to it."""
    return {
        name: one.model_copy(
            update={"top_k": one.top_k or top_k, "objective": one.objective or objective}
        )
        for name, one in {
            DEFAULT_SURFACE: Surface.model_construct(**dict(lists)),
            **surfaces,
        }.items()
    }


def check_rules(lists: Rules, surfaces: Mapping[str, Surface], declared: Declared) -> None:
    tables = {"lists": lists} | {f"surfaces.{name}": one for name, one in surfaces.items()}
    for table, rules in tables.items():
        if rules.repeats_for != REPEATS_FOR and not rules.max_repeats:
            raise ValueError(f"{table}: repeats_for does nothing alone; set max_repeats too")
        named = (field.name for field in fields_of(condition_of(rules.where)))
        try:
            check_readable({*named, *rules.item_fields}, declared)
        except RuleError as error:
            raise ValueError(f"{table}: {error}") from None


def check_surfaces(
    surfaces: Mapping[str, Surface],
    kinds: Mapping[str, FeedbackKind],
    heads: Heads,
    declared: Declared,
    settings: Collection[str],
) -> None:
    if len(surfaces) > MAX_SURFACES:
        raise ValueError(f"surfaces has {len(surfaces)}, and the limit is {MAX_SURFACES}")
    for name, surface in surfaces.items():
        if name == DEFAULT_SURFACE:
            raise ValueError(f"surfaces.{name}: the rules of that surface go under [lists]")
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
            raise ValueError(
                f"{name!r} cannot name a surface, since it ends a topic's name; use up to 40 "
                "small letters, digits, - and _"
            )
        try:
            if fault := declared.fault("context", surface.context):
                raise ValueError(fault)
            check_objective(surface.objective, heads, settings)
            check_kinds(kinds, surface.top_k)
        except ValueError as error:
            raise ValueError(f"surfaces.{name}: {error}") from None
