"""The mappings that `[log]` and its flags stand for: of a log, and of an attribute file."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

from freshrank.config.logs import CONTEXT, EVENT_FIELDS, FLAT_FIELDS, LogOptions
from freshrank.config.mapping import WHOLE, Mapping, Section, section_of
from freshrank.config.mapping.conditions import EMPTY, FILLED, condition_of, terms_of
from freshrank.config.mapping.from_sources import SECTIONS, from_sources
from freshrank.config.mapping.paths import MATCHING, several
from freshrank.config.mapping.presets import preset_named
from freshrank.errors import FreshrankError
from freshrank.schema.declared import Declared
from freshrank.schema.heads import BUILT_IN, Head, Heads

_TEST = re.compile(r"(.+?)\s*(?:([<>!]=|[<>])|==?)\s*(.+)")  # such as rating>=4
# A dump of several topics may give each row its topic's name.
_WORDS = {"slate": "impression", **{word: word for word in ("impression", "click", "dislike")}}
_WORDS |= {f"{word}s": meaning for word, meaning in _WORDS.items()}


def from_log(
    options: LogOptions, heads: Heads, found: Collection[str] = (), context: Sequence[str] = ()
) -> Mapping:
    """`found` has the file's columns in lower case, and `context` those that `--context` names."""
    preset = preset_named(options.format)
    if preset.sources:
        mapping = from_sources(_amended(options, heads, context), heads)
    else:
        mapping = _Columns(options, heads, found, context).mapping()
    for path in (x for one in mapping.sections for _, paths in one.values for x in paths):
        if path.lower() in preset.outcomes:
            raise FreshrankError(
                f"{path!r} is an outcome in {options.format}'s logs, known only after the item "
                "was shown; as context it would leak the label, so leave it out"
            )
    header = options.header or tuple(preset.headers.get("log", ()))
    first, *others = (one._replace(asked=()) for one in mapping.sections)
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


def _amended(options: LogOptions, heads: Heads, context: Sequence[str]) -> dict[str, Any]:
    """A preset's sections, as `[sources]` would amend them to mean what the flags do."""
    preset = preset_named(options.format)
    kinds = {"impression": "impressions", "click": "clicks", "dislike": "dislikes"}
    given: dict[str, Any] = {key: {} for key in kinds.values() if key in preset.sources}
    feedback: dict[str, dict[str, Any]] = {}

    def section(meaning: str) -> dict[str, Any]:
        table = given if meaning in kinds else feedback
        own: dict[str, Any] = table.setdefault(kinds.get(meaning, meaning), {})
        return own

    words = options.columns.get("type", preset.words)
    if options.types and not words:
        raise FreshrankError(f"{options.format}'s records have no type; leave out --type")
    meant = {
        word: meaning
        for meaning, key in kinds.items()
        for word in several(preset.sources.get(key, {}).get("when", {}).get(preset.words, ()))
    } | options.types
    for meaning in (*kinds, *(head.name for head in heads[len(BUILT_IN) :])):
        own = [word for word in meant if meant[word] == meaning]
        if own and options.types:
            section(meaning)["when"] = {words: own}
    for name, path in options.columns.items():
        for key, own_keys in (given | feedback).items():
            fields = SECTIONS.get(key, SECTIONS["actions"])[1]
            is_slate = key == "impressions" and name == "item" and "items" in options.columns
            if name in fields and name != "type" and not is_slate:
                own_keys[name] = path
    if named := _contexts(options.columns, context):
        usual = preset.sources.get("impressions", {}).get("context", {})
        section("impression")["context"] = (usual if type(usual) is dict else {"": usual}) | named
    times = options.model_dump(include={"ts_unit", "ts_format"}, exclude_none=True)
    return given | times | {"preset": options.format, "feedback": feedback}


def _contexts(columns: dict[str, str], asked: Sequence[str]) -> dict[str, str]:
    named = {n.removeprefix(CONTEXT): path for n, path in columns.items() if n.startswith(CONTEXT)}
    for path in map(str.strip, asked):
        name = path.lower().removeprefix(CONTEXT)
        if name not in named and path.lower() not in map(str.lower, named.values()):
            named[name] = path
    return named


class _Columns:
    """Each field's column: that of its own name, unless the preset or a setting names another."""

    def __init__(
        self, options: LogOptions, heads: Heads, found: Collection[str], asked: Sequence[str]
    ) -> None:
        self._options, self._heads, self._found = options, heads, found
        self._preset = preset_named(options.format)
        known = {*FLAT_FIELDS, *(head.name for head in heads)}
        usual = {n: path for n, path in self._preset.columns.items() if n in known or "." in n}
        if "click" in options.columns and self._test(usual.get("dislike", ""))[1] is not None:
            del usual["dislike"]  # it would be judged on another scale
        self._mapped = usual | options.columns
        self._context = _contexts(self._mapped, asked)
        for name, path in self._context.items():
            if path.lower() == name and CONTEXT + name in found and name not in found:
                self._context[name] = CONTEXT + name
            elif path.lower() == name and CONTEXT + name in found:
                raise FreshrankError(
                    f"{name!r} and {CONTEXT + name!r} are the same context; rename one"
                )

    def mapping(self) -> Mapping:
        mapped, kinds = self._mapped, [head.name for head in self._heads]
        has = {
            x for x in ("type", "click") if self._test(mapped.get(x, x))[0].lower() in self._found
        }
        said = mapped.keys() & {"type", "click"}
        # The file tells, if it has just one of the two; else whichever was mapped does.
        is_typed = said != {"click"} and (has if len(has) == 1 else said) == {"type"}
        if is_typed or (not self._found and not said and self._options.types):
            names = [name for name in EVENT_FIELDS if name != "value" or len(kinds) > len(BUILT_IN)]
            return self._events(self._paths(names), "type", "user", "ts")
        if "items" in mapped and not has | said:
            return self._slates(self._paths(["user", "items", "item", "ts", "id", "position"]))
        paths = self._paths([*dict.fromkeys([*FLAT_FIELDS, *kinds])])
        return self._flat(paths, "user", "item", "ts", "click", *kinds[len(BUILT_IN) :])

    def _flat(self, paths: dict[str, str], *required: str) -> Mapping:
        sections = [self._impressions(paths, {})]
        for head in (head for head in self._heads if head.name in paths):
            path, wanted = self._test(paths[head.name])
            usual = "!= 0" if head.numeric else True
            keys: dict[str, Any] = {"when": {path: usual if wanted is None else wanted}}
            keys |= {"value": path} if head.numeric else {}
            sections.append(self._feedback(head, paths, keys))
        path, wanted = self._test(paths.get("click", "click"))
        expected = {"write 1 or 0, or true or false": {path: FILLED}} if wanted is None else {}
        expected |= {} if "click" in self._options.columns else self._preset.expected
        checks = [(condition_of(table), fix) for fix, table in expected.items()]
        return self._whole(sections, paths, required, checks)._replace(is_flat=True)

    def _slates(self, paths: dict[str, str]) -> Mapping:
        chosen = {"when": {paths.get("item", "item"): FILLED}}
        sections = [self._impressions(paths, {}), self._feedback(BUILT_IN[0], paths, chosen)]
        return self._whole(sections, paths, ("user", "item", "ts"), [])

    def _events(self, paths: dict[str, str], *required: str) -> Mapping:
        kinds, at = [head.name for head in self._heads], paths.get("type", "type")
        types = {word.lower(): meaning for word, meaning in self._options.types.items()}
        meant = _WORDS | {kind: kind for kind in kinds} | types

        def words(*meanings: str) -> dict[str, Any]:
            return {at: [word for word in meant if meant[word] in meanings]}

        slate, item, named, undo = (
            paths.get(x, x) for x in ("items", "item", "impression", "undo")
        )
        unanswered = {named: EMPTY} if "impression" in paths else {}
        carrying = words(*kinds) | {slate: FILLED, item: FILLED} | unanswered
        tables = [words("impression"), *([carrying] if "items" in paths else [])]
        sections = [self._impressions(paths, {"when": tables})]
        for head in self._heads:
            own = ["id", "impression", "undo", *(() if head in BUILT_IN else ["value"])]
            keys = {name: paths[name] for name in own if name in paths}
            sections.append(self._feedback(head, paths, keys | {"when": words(head.name)}))

        others = words(*kinds, "ignore")
        untyped = [{at: EMPTY}] if "type" in self._mapped else []  # such as Segment's `identify`
        fix = (
            f"write impression, {', '.join(kinds[:-1])} or {kinds[-1]}, or say what it means with "
            f"--type WORD=impression, {', '.join(kinds)} or ignore. Declare a further kind as "
            "[feedback.NAME]. A flat log needs a click column instead"
        )
        checks = [(condition_of(words("impression"), others, *untyped), fix)]
        if "undo" in paths:
            fix = "only feedback can be undone, and not an impression"
            checks.append((condition_of({undo: (False, EMPTY)}, others, *untyped), fix))
        if "items" in paths and "item" in paths:
            fix = "give an impression `item` or `items`, not both"
            checks.append((condition_of({slate: EMPTY}, {item: EMPTY}, others, *untyped), fix))
        mapping = self._whole(sections, paths, required, checks)
        return mapping._replace(columns=(*mapping.columns, ("item", (item, slate))))

    def _impressions(self, paths: dict[str, str], keys: dict[str, Any]) -> Section:
        own = {name: paths[name] for name in SECTIONS["impressions"][1] if name in paths}
        values = {"context": {"": "context", **self._context}, "features": "features"}
        return self._section("impressions", own | values | keys, None)

    def _feedback(self, head: Head, paths: dict[str, str], keys: dict[str, Any]) -> Section:
        own = {name: paths[name] for name in ("user", "item", "ts") if name in paths}
        return self._section("feedback", own | keys, head.name)

    def _section(self, role: Any, keys: dict[str, Any], kind: str | None) -> Section:
        keys |= self._options.model_dump(include={"ts_unit", "ts_format"}, exclude_none=True)
        named = {*self._mapped, *(["context"] if self._context else [])}
        return section_of("", role, keys, kind=kind, named=frozenset(named))

    def _whole(
        self,
        sections: list[Section],
        paths: dict[str, str],
        required: Sequence[str],
        checks: list[Any],
    ) -> Mapping:
        own = {self._test(path)[0].lower() for path in paths.values()} | {"click", "dislike"}
        for path in (path for path in self._context.values() if path.lower() in own):
            raise FreshrankError(
                f"{path!r} is one of the log's own fields and cannot be context; name other columns"
            )
        needed = [
            name
            for name in dict.fromkeys([*required, *paths])
            if name in (*required, *self._mapped)
        ]
        columns = [(name, self._test(paths.get(name, name))[:1]) for name in needed]
        columns += [(CONTEXT + name, (path,)) for name, path in self._context.items()]
        return Mapping(tuple(sections), True, expected=tuple(checks), columns=tuple(columns))

    def _paths(self, fields: Sequence[str]) -> dict[str, str]:
        """A column that is mapped to one field is not read as the field of its own name too."""
        taken, paths = set(map(str.lower, self._mapped.values())), dict[str, str]()
        for name in (name for name in fields if name in self._mapped or name not in taken):
            path = paths[name] = self._mapped.get(name, name)
            if (first := next(x for x in paths if paths[x].lower() == path.lower())) != name:
                raise FreshrankError(
                    f"{first} and {name} would both be read from the column {path!r}; give each "
                    "its own with --column"
                )
        return paths

    def _test(self, text: str) -> tuple[str, Any]:
        """A label's column, and what it must hold if that is written after it."""
        if text.lower() in self._found or MATCHING in text or not (test := _TEST.fullmatch(text)):
            return text, None
        path, comparison, operand = test.groups()
        if comparison:
            return path, f"{comparison} {operand}"
        return path, int(operand) if operand.isdecimal() and len(operand) < 19 else operand
