"""The mappings that `[log]` and its flags stand for: of a log, and of an attribute file."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from freshrank.config.logs import LogOptions
from freshrank.config.mapping import WHOLE, Mapping, section_of
from freshrank.config.mapping.conditions import EMPTY, terms_of
from freshrank.config.mapping.from_columns import Columns, contexts_of
from freshrank.config.mapping.from_sources import SECTIONS, from_sources
from freshrank.config.mapping.paths import several
from freshrank.config.mapping.presets import preset_named
from freshrank.errors import FreshrankError
from freshrank.schema.declared import Declared
from freshrank.schema.heads import BUILT_IN, Heads

_SECTION_OF = {"impression": "impressions", "click": "clicks", "dislike": "dislikes"}


def from_log(
    options: LogOptions, heads: Heads, found: Collection[str] = (), context: Sequence[str] = ()
) -> Mapping:
    """`found` has the file's columns in lower case, and `context` those that `--context` names."""
    preset = preset_named(options.format)
    if preset.sources:
        mapping = from_sources(_amended(options, context), heads)
    else:
        mapping = Columns(options, heads, found, context).mapping()
    for path in (x for one in mapping.sections for _, paths in one.values for x in paths):
        if path.lower() in preset.outcomes:
            raise FreshrankError(
                f"{path!r} is an outcome in {options.format}'s logs, known only after the item "
                "was shown; as context it would leak the label, so leave it out"
            )
    header = options.header or tuple(preset.headers.get("log", ()))
    # Of all that the flags stand for, only the user's own words are expected to match something.
    first, *others = mapping.with_each(asked=()).sections
    meant = [word for word, meaning in options.types.items() if meaning != "ignore"]
    words = {options.columns.get("type", preset.words or "type"): meant}
    sections = first._replace(asked=() if mapping.is_flat else terms_of(words)), *others
    return mapping._replace(sections=sections, header=header, has_quotes=preset.has_quotes)


def for_attributes(
    options: LogOptions, key: Literal["item", "user"], declared: Declared
) -> list[Mapping]:
    """The ways in which an attribute file may be written, the likeliest first."""
    preset, role = preset_named(options.format), SECTIONS[f"{key}s"][0]
    own_key = options.columns.get(f"{key}_key")
    ids = own_key or tuple(filter(None, [options.columns.get(key), preset.columns.get(key), key]))
    keys = {key: ids, "attributes": WHOLE, "removed": {"removed": ("true", "1", "yes")}}
    plain = section_of("", role, keys)
    plain = plain._replace(values=(*plain.values, ("", ("attributes",))))
    required = ((f"{key}_key", several(ids)),)
    ways = [Mapping((plain,), is_tabular=True, columns=required, has_quotes=preset.has_quotes)]
    if role in preset.sources | preset.optional:
        own: dict[str, Any] = {key: own_key} if own_key else {}
        if texts := {name: name for name in preset.if_declared if declared.holds(name)}:
            own["attributes"] = preset.optional.get(role, {}).get("attributes", {}) | texts
        whole = from_sources({"preset": options.format, role: own}, BUILT_IN)
        published = whole._replace(
            sections=tuple(one for one in whole.sections if one.role == role),
            is_tabular=preset.is_tabular or not preset.sources,
            header=tuple(preset.headers.get(role, ())),
        )
        ways.insert(0, published)
    return ways


def _amended(options: LogOptions, context: Sequence[str]) -> dict[str, Any]:
    """A preset's sections, as `[sources]` would amend them to mean what the flags do."""
    preset = preset_named(options.format)
    sections: dict[str, Any] = {x: {} for x, key in _SECTION_OF.items() if key in preset.sources}
    sections |= {meaning: {"when": when} for meaning, when in _whens(options).items()}
    for name, path in options.columns.items():
        for meaning, keys in sections.items():
            fields = SECTIONS[_SECTION_OF.get(meaning, "actions")][1]
            is_slate = meaning == "impression" and name == "item" and "items" in options.columns
            if name in fields and name != "type" and not is_slate:
                keys[name] = path
    if named := contexts_of(options.columns, context):
        usual = preset.sources.get("impressions", {}).get("context", {})
        usual = usual if isinstance(usual, dict) else {"": usual}
        sections.setdefault("impression", {})["context"] = usual | named
    built_in = {key: sections.pop(x) for x, key in _SECTION_OF.items() if x in sections}
    times = options.model_dump(include={"ts_unit", "ts_format"}, exclude_none=True)
    return built_in | times | {"preset": options.format, "feedback": sections}


def _whens(options: LogOptions) -> dict[str, Any]:
    """What `--type` makes of a preset's `when` for each meaning."""
    preset, types = preset_named(options.format), options.types
    path = options.columns.get("type", preset.words)
    if not types:
        return {}
    if not path:
        raise FreshrankError(f"{options.format}'s records have no type; leave out --type")
    usual = {
        meaning: several(preset.sources[key].get("when", {}).get(preset.words, ()))
        for meaning, key in _SECTION_OF.items()
        if key in preset.sources
    }
    meant = {word: meaning for meaning, words in usual.items() for word in words} | types
    whens: dict[str, Any] = {
        meaning: {path: [word for word in meant if meant[word] == meaning]}
        for meaning in meant.values()
        if meaning != "ignore"
    }
    for meaning in sorted(usual.keys() - whens.keys()):
        # Feedback of any kind may carry a slate, so only `ignore` takes that away.
        is_slate = meaning == "impression" and not usual[meaning]
        if others := [f'!= "{x}"' for x in types if not is_slate or types[x] == "ignore"]:
            # Its own words have all been given away, or else it has none and takes any other.
            own = usual[meaning]
            whens[meaning] = {path: [*own, *others]} if own else [{path: others}, {path: EMPTY}]
    return whens
