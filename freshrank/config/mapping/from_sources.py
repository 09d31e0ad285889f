"""The mapping that `[sources]` stands for, with its preset and its defaults filled in."""

import re
from itertools import combinations
from typing import Any

from freshrank.config.mapping import Mapping, Role, Section, section_of
from freshrank.config.mapping.conditions import FILLED, Term, terms_of
from freshrank.config.mapping.paths import several
from freshrank.config.mapping.presets import Preset, preset_named
from freshrank.schema.heads import BUILT_IN, Heads

_OF_FEEDBACK = ("user", "item", "ts", "id", "impression")
# Each section's role, and the fields that are read from their own names unless they are mapped.
SECTIONS: dict[str, tuple[Role, tuple[str, ...]]] = {
    "impressions": ("impressions", ("user", "items", "item", "position", "ts", "id", "context")),
    "clicks": ("feedback", _OF_FEEDBACK),
    "dislikes": ("feedback", _OF_FEEDBACK),
    "actions": ("feedback", (*_OF_FEEDBACK, "type", "value", "undo")),
    "items": ("items", ("item", "attributes")),
    "users": ("users", ("user", "attributes")),
}
_SHARED = {"topic", "user", "ts", "ts_unit", "ts_format", "id"}
_DELETED: list[dict[str, Any]] = [  # as Debezium says so
    {at + path: wanted for path, wanted in table.items()}
    for at in ("", "payload.")
    for table in (
        {"op": "d", "before": FILLED},
        {"op": "d", "source": FILLED},  # MongoDB's has no `before`
        {"__op": "d"},
        {"__deleted": "true"},
    )
]
_STATUS = re.compile(
    r"(?i)(^|[._]|is)(status|state|active|enabled|available|availability|published|visible"
    r"|visibility|live|stock|deleted|hidden|archived)$"
)


def from_sources(given: dict[str, Any], heads: Heads) -> Mapping:
    """`given` has the keys of `[sources]` that are set."""
    preset = preset_named(given.get("preset"))
    kinds = set(given.get("feedback", ()))
    if preset.has_named_kinds and "actions" not in given:
        kinds |= {head.name for head in heads if head not in BUILT_IN and not head.numeric}
    sections = [
        *(_section(key, None, given, heads) for key in SECTIONS if key in preset.sources | given),
        *(_section("actions", kind, given, heads) for kind in sorted(kinds)),
    ]
    mapping = Mapping(
        tuple(sections),
        preset.is_tabular,
        each=given.get("each", preset.sources.get("each")),
        header=tuple(preset.headers.get("log", ())),
        has_quotes=preset.has_quotes,
    )
    return mapping._replace(sections=tuple(_removing_by_status(one, mapping) for one in sections))


def check_topics(mapping: Mapping) -> None:
    for section in mapping.sections:
        if not section.topics:
            raise ValueError(f"{section.name} needs a topic")
    for one, other in combinations(mapping.sections, 2):
        shared = set(one.topics) & set(other.topics)
        if shared and one.when == other.when and not _may_share(one, other):
            raise ValueError(
                f"{one.name} and {other.name} would take the same records of {min(shared)}; tell "
                'them apart, as in when = { type = "click" }'
            )


def _may_share(*pair: Section) -> bool:
    """A click may carry its slate or its watch time, and a purchase count as a click too."""
    one, other = pair
    if (one.role, other.role) == ("impressions", "feedback"):
        shown, chosen = ([x.fields.get(name) for name in ("items", "item")] for x in pair)
        if shown[0] and chosen != shown and not (chosen[1] and chosen[1] == shown[1]):
            return True
    declared = (x for x in pair if x.name.startswith("sources.feedback."))
    return any(any(x.when) or "value" in x.named for x in declared)


def _section(key: str, kind: str | None, given: dict[str, Any], heads: Heads) -> Section:
    role, natives = SECTIONS[key]
    own = given.get("feedback", {}).get(kind, {}) if kind else given.get(key, {})
    base = _preset_keys(preset_named(own.get("preset", given.get("preset"))), key, kind)
    own = {name: given[name] for name in _SHARED & given.keys()} | own
    if own.keys() & {"item", "items"}:  # a preset's belong to its own items
        base = {name: base[name] for name in base.keys() - {"item", "items", "features"}}
    keys = base | own
    # `item = "id"` must not leave `id` to be read as the event's own id as well.
    paths = (one for name in natives for one in several(keys.get(name)) if isinstance(one, str))
    taken = {*paths, *(("item", "items") if keys.keys() & {"item", "items"} else ())}
    if preset_named(given.get("preset")).is_tabular:  # a table's other columns are its own
        taken |= set(natives)
    keys = {name: name for name in natives if name not in taken} | keys

    tables = [base.get("when", {}) | table for table in several(own.get("when", {}))]
    if isinstance(undo := keys.get("undo"), dict):  # "unlike" need not be listed twice
        tables += [table | undo for table in tables if table.keys() & undo.keys()]
    keys["when"] = tables
    if role in ("items", "users"):
        native = [{"removed": True}] if role == "items" else []
        keys["removed"] = [*several(keys.get("removed", native)), *_DELETED]
    if kind:
        keys.pop("type", None)
        if not any(head.numeric for head in heads if head.name == kind):
            keys.pop("value", None)
    name = f"sources.feedback.{kind}" if kind else f"sources.{key}"
    kind = kind or {"clicks": "click", "dislikes": "dislike"}.get(key)
    asked = terms_of(*several(own.get("when", {})))
    if isinstance(undo := own.get("undo"), str | dict):
        asked += terms_of(undo if isinstance(undo, dict) else {undo: FILLED})
    if isinstance(flag := own.get("removed"), str | dict):
        asked += terms_of(dict.fromkeys(several(flag) if type(flag) is str else flag, FILLED))
    named = frozenset(own) - _SHARED.difference(natives)  # an item need have no user, nor a time
    return section_of(name, role, keys, kind=kind, named=named, asked=asked)


def _preset_keys(preset: Preset, key: str, kind: str | None) -> dict[str, Any]:
    shared: dict[str, Any] = {
        name: preset.sources[name] for name in _SHARED & preset.sources.keys()
    }
    if SECTIONS[key][0] != "feedback":
        return shared | (preset.optional | preset.sources).get(key, {})
    if key in preset.sources or "clicks" not in preset.sources:
        return shared | dict(preset.sources.get(key, {}))
    # Feedback that the preset lacks is written as its clicks are, under another word.
    like_clicks: dict[str, Any] = shared | preset.sources["clicks"]
    word = {preset.words: kind or key.removesuffix("s")} if preset.words else {}
    is_any_kind = key == "actions" and not kind
    return shared if is_any_kind else like_clicks | {"when": like_clicks.get("when", {}) | word}


def _removing_by_status(section: Section, mapping: Mapping) -> Section:
    """An item that stops meeting `when = { status = "live" }` must go, not stay as it last was."""
    if section.role != "items" or len(section.when) > 1:
        return section
    status = tuple(term for term in section.when[0] if _STATUS.search(term.path))
    kind = tuple(term for term in section.when[0] if term not in status)
    if not status or not (kind or mapping.is_alone(section)):
        return section
    filled = tuple(Term(term.path, (), (("!=", ""),)) for term in status)
    return section._replace(when=(kind + filled,), listed=(status,))
