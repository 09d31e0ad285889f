"""The mapping of a table whose columns have freshrank's names, or those that `[log]` gives."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from freshrank.config.logs import CONTEXT, EVENT_FIELDS, FLAT_FIELDS, LogOptions
from freshrank.config.mapping import Mapping, Role, Section, section_of
from freshrank.config.mapping.conditions import EMPTY, FILLED, condition_of
from freshrank.config.mapping.from_sources import SECTIONS
from freshrank.config.mapping.paths import MATCHING
from freshrank.config.mapping.presets import preset_named
from freshrank.errors import FreshrankError
from freshrank.schema.heads import BUILT_IN, Heads

_TEST = re.compile(r"(.+?)\s*(?:([<>!]=|[<>])|==?)\s*(.+)")  # such as rating>=4
# A dump of several topics may give each row its topic's name.
_WORDS = {"slate": "impression", **{word: word for word in ("impression", "click", "dislike")}}
_WORDS |= {f"{word}s": meaning for word, meaning in _WORDS.items()}

_Paths = dict[str, str]  # by field
_Table = dict[str, Any]  # as `when` is written


def contexts_of(columns: dict[str, str], asked: Sequence[str]) -> dict[str, str]:
    """Each context's path, as `--column context.NAME=PATH` and `--context PATH` give them."""
    named = {n.removeprefix(CONTEXT): path for n, path in columns.items() if n.startswith(CONTEXT)}
    for path in map(str.strip, asked):
        name = path.lower().removeprefix(CONTEXT)
        if name not in named and path.lower() not in map(str.lower, named.values()):
            named[name] = path
    return named


class Columns:
    """Each field's column: that of its own name, unless the preset or a setting names another."""

    def __init__(
        self, options: LogOptions, heads: Heads, found: Collection[str], asked: Sequence[str]
    ) -> None:
        self._options, self._heads, self._found = options, heads, found
        self._preset, self._kinds = preset_named(options.format), [head.name for head in heads]
        self._declared = self._kinds[len(BUILT_IN) :]
        known = {*FLAT_FIELDS, *self._kinds}
        usual = {n: path for n, path in self._preset.columns.items() if n in known or "." in n}
        if "click" in options.columns and self._label(usual.get("dislike", ""))[1] is not None:
            del usual["dislike"]  # it would be judged on another scale
        self._mapped = usual | options.columns
        self._context = contexts_of(self._mapped, asked)
        for name, path in self._context.items():
            if path.lower() == name and (full := CONTEXT + name) in found:
                if name in found:
                    raise FreshrankError(f"{name!r} and {full!r} are the same context; rename one")
                self._context[name] = full

    def mapping(self) -> Mapping:
        """The file tells its layout if it has one of `type` and `click`. Else the settings do."""
        said = self._mapped.keys() & {"type", "click"}
        has = {x for x in ("type", "click") if self._column(x).lower() in self._found}
        is_typed = said != {"click"} and (has if len(has) == 1 else said) == {"type"}
        if is_typed or (self._options.types and not self._found and not said):
            return self._event_log()
        if "items" in self._mapped and not has and not said:
            return self._clicks_with_slates()
        return self._flat_log()

    def _flat_log(self) -> Mapping:
        paths = self._paths([*dict.fromkeys([*FLAT_FIELDS, *self._kinds])])
        sections = [self._impressions(paths)]
        for head in (head for head in self._heads if head.name in paths):
            path, wanted = self._label(paths[head.name])
            usual, value = ("!= 0", {"value": path}) if head.numeric else (True, {})
            when = {path: usual if wanted is None else wanted}
            sections.append(self._feedback(head.name, paths, when=when, **value))
        path, wanted = self._label(paths.get("click", "click"))
        checks = {"write 1 or 0, or true or false": [{path: FILLED}]} if wanted is None else {}
        if "click" not in self._options.columns:
            checks |= {fix: [table] for fix, table in self._preset.expected.items()}
        required = "user", "item", "ts", "click", *self._declared
        return self._whole(sections, paths, required, checks)._replace(is_flat=True)

    def _clicks_with_slates(self) -> Mapping:
        paths = self._paths(["user", "items", "item", "ts", "id", "position"])
        clicks = self._feedback("click", paths, when={paths.get("item", "item"): FILLED})
        return self._whole([self._impressions(paths), clicks], paths, ("user", "item", "ts"), {})

    def _event_log(self) -> Mapping:
        paths = self._paths([name for name in EVENT_FIELDS if name != "value" or self._declared])
        slate, item = paths.get("items", "items"), paths.get("item", "item")
        shown = [self._meaning("impression")]
        if "items" in paths:  # feedback may carry its slate, unless it names an impression
            unanswered = {paths["impression"]: EMPTY} if "impression" in paths else {}
            shown.append(self._meaning(*self._kinds) | {slate: FILLED, item: FILLED} | unanswered)
        sections = [self._impressions(paths, when=shown)]
        for kind in self._kinds:
            names = ["id", "impression", "undo", *(["value"] if kind in self._declared else [])]
            own = {name: paths[name] for name in names if name in paths}
            sections.append(self._feedback(kind, paths, when=self._meaning(kind), **own))
        mapping = self._whole(sections, paths, ("type", "user", "ts"), self._event_checks(paths))
        return mapping._replace(columns=(*mapping.columns, ("item", (item, slate))))

    def _event_checks(self, paths: _Paths) -> dict[str, list[_Table]]:
        kinds, no_impression = self._kinds, [self._meaning(*self._kinds, "ignore")]
        if "type" in self._mapped:  # a row may then have none, as Segment's `identify` has
            no_impression.append({self._mapped["type"]: EMPTY})
        unknown = (
            f"write impression, {', '.join(kinds[:-1])} or {kinds[-1]}, or say what it means with "
            f"--type WORD=impression, {', '.join(kinds)} or ignore. Declare a further kind as "
            "[feedback.NAME]. A flat log needs a click column instead"
        )
        checks = {unknown: [self._meaning("impression")]}
        if "undo" in paths:
            fix = "only feedback can be undone, and not an impression"
            checks[fix] = [{paths["undo"]: (False, EMPTY)}]
        if "items" in paths and "item" in paths:
            fix = "give an impression `item` or `items`, not both"
            checks[fix] = [{paths["items"]: EMPTY}, {paths["item"]: EMPTY}]
        return {fix: [*tables, *no_impression] for fix, tables in checks.items()}

    def _meaning(self, *meanings: str) -> _Table:
        """That a row's type is a word with one of these meanings."""
        own = {word.lower(): meaning for word, meaning in self._options.types.items()}
        meant = _WORDS | {kind: kind for kind in self._kinds} | own
        return {self._mapped.get("type", "type"): [x for x in meant if meant[x] in meanings]}

    def _impressions(self, paths: _Paths, **keys: Any) -> Section:
        own = {name: paths[name] for name in SECTIONS["impressions"][1] if name in paths}
        values = {"context": {"": "context", **self._context}, "features": "features"}
        return self._section("impressions", own | values | keys, None)

    def _feedback(self, kind: str, paths: _Paths, **keys: Any) -> Section:
        own = {name: paths[name] for name in ("user", "item", "ts") if name in paths}
        return self._section("feedback", own | keys, kind)

    def _section(self, role: Role, keys: dict[str, Any], kind: str | None) -> Section:
        keys |= self._options.model_dump(include={"ts_unit", "ts_format"}, exclude_none=True)
        named = {*self._mapped, *(["context"] if self._context else [])}
        return section_of("", role, keys, kind=kind, named=frozenset(named))

    def _whole(
        self,
        sections: list[Section],
        paths: _Paths,
        required: Sequence[str],
        checks: dict[str, list[_Table]],
    ) -> Mapping:
        """`checks` has, by the remedy, the tables of which every row must pass one."""
        own = {self._column(name).lower() for name in paths} | {"click", "dislike"}
        for path in (path for path in self._context.values() if path.lower() in own):
            raise FreshrankError(
                f"{path!r} is one of the log's own fields and cannot be context; name other columns"
            )
        needed = dict.fromkeys([*required, *(name for name in paths if name in self._mapped)])
        columns = [(name, (self._column(name),)) for name in needed]
        columns += [(CONTEXT + name, (path,)) for name, path in self._context.items()]
        expected = tuple((condition_of(*tables), fix) for fix, tables in checks.items())
        return Mapping(tuple(sections), is_tabular=True, expected=expected, columns=tuple(columns))

    def _paths(self, fields: Sequence[str]) -> _Paths:
        """A column that is mapped to one field is not read as the field of its own name too."""
        taken, paths = set(map(str.lower, self._mapped.values())), _Paths()
        for name in (name for name in fields if name in self._mapped or name not in taken):
            path = paths[name] = self._mapped.get(name, name)
            if (first := next(x for x in paths if paths[x].lower() == path.lower())) != name:
                raise FreshrankError(
                    f"{first} and {name} would both be read from the column {path!r}; give each "
                    "its own with --column"
                )
        return paths

    def _column(self, field: str) -> str:
        return self._label(self._mapped.get(field, field))[0]

    def _label(self, text: str) -> tuple[str, Any]:
        """A label's column, and what it must hold if that is written after it."""
        if text.lower() in self._found or MATCHING in text or not (test := _TEST.fullmatch(text)):
            return text, None
        path, comparison, operand = test.groups()
        if comparison:
            return path, f"{comparison} {operand}"
        return path, int(operand) if operand.isdecimal() and len(operand) < 19 else operand
