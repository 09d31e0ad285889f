"""Which of a log's columns holds each field and each context attribute."""

from collections.abc import Sequence

from freshrank.config.logs import CONTEXT, EVENT_FIELDS, FLAT_FIELDS, LogOptions
from freshrank.errors import FreshrankError
from freshrank.inputs.files.publishers import PUBLISHERS
from freshrank.inputs.files.table import FEATURES, OF_ENTRIES, Table, Wanted
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.heads import BUILT_IN, Heads


class Mapping:
    """Each field's column: that of its own name, unless the format or a setting names another."""

    def __init__(
        self,
        options: LogOptions,
        context: Sequence[str],
        heads: Heads = BUILT_IN,
        declared: Declared = UNDECLARED,
    ) -> None:
        self.options, self.heads, self.declared = options, heads, declared
        self.kinds = heads[len(BUILT_IN) :]  # the declared ones
        self._publisher = PUBLISHERS[options.format]
        published, names = self._publisher.feedback, [head.name for head in self.kinds]
        of_kinds = {name: published[name] for name in names if name in published}
        self._columns = {**self._publisher.columns, **of_kinds, **options.columns}
        self._asked = [name.strip().lower() for name in context]
        self.rating = None if "click" in self._columns else self._publisher.rating
        mapped = [column for name, column in self._columns.items() if name.startswith(CONTEXT)]
        for name in self._publisher.outcomes.intersection([*self._asked, *mapped]):
            raise FreshrankError(
                f"{name!r} is an outcome in {options.format}'s logs, known only after the item "
                "was shown; as context it would leak the label, so leave it out"
            )

    def wanted(self) -> Wanted:
        names = {*map(self._source, FLAT_FIELDS + EVENT_FIELDS), *self._columns.values()}
        names |= {*self._asked, *filter(None, [self.rating]), *(head.name for head in self.kinds)}
        names.add(self._source("items") + OF_ENTRIES)
        return Wanted(
            keys=frozenset([self._source("user")]),
            needs=lambda name: name in names or name.startswith((CONTEXT, FEATURES)),
            nested=frozenset({"context", "features"}.union(*map(parents, names))),
            slate=self._source("items"),
        )

    def is_event_log(self, table: Table) -> bool:
        found = {name for name in ("type", "click") if self._source(name) in table.columns}
        mapped = self._columns.keys() & {"type", "click"}
        if self.rating or mapped == {"click"}:
            return False
        # The file tells, if it has just one of the two; else whichever was mapped does.
        return found == {"type"} if len(found) == 1 else mapped == {"type"}

    def fields(self, table: Table, names: Sequence[str], required: Sequence[str]) -> dict[str, str]:
        """The columns of those fields that the log has. One that was mapped must be there."""
        taken = set(self._columns.values())
        found: dict[str, str] = {}
        for name in names:
            column = self._source(name)
            if name in required or name in self._columns:
                table.column(column, self._fix(table, name))
            elif column not in table.columns or column in taken:
                continue
            if other := next((other for other in found if found[other] == column), None):
                raise FreshrankError(
                    f"{table.path}: {other} and {name} would both be read from the column "
                    f"{column!r}; give each its own with --column"
                )
            found[name] = column
        return found

    def contexts(self, table: Table, fields: dict[str, str]) -> dict[str, str]:
        """The column that holds each context attribute."""
        mapped = {name: one for name, one in self._columns.items() if name.startswith(CONTEXT)}
        taken = {*fields.values(), *mapped.values()}
        own = {name: name for name in table.columns if name.startswith(CONTEXT)}
        every = {name: name for name in own if name not in taken} | mapped
        names = {name.removeprefix(CONTEXT): column for name, column in every.items()}
        for name in self._asked:
            if name in names.values() or (name in names and name not in table.columns):
                continue
            attribute = name.removeprefix(CONTEXT)
            if names.setdefault(attribute, name) != name:
                raise FreshrankError(
                    f"{table.path}: {name!r} and {names[attribute]!r} are the same context; "
                    "rename one"
                )
        for column in names.values():
            if column in fields.values() or column in ("click", "dislike"):
                raise FreshrankError(
                    f"{column!r} is one of the log's own fields and cannot be context; "
                    "name other columns"
                )
            table.column(column, "as context, name one of these")
        return dict(sorted(names.items()))

    def _source(self, field: str) -> str:
        return self._columns.get(field, field)

    def _fix(self, table: Table, field: str) -> str:
        for name, publisher in PUBLISHERS.items():
            fits = name and table.columns.keys() >= set(publisher.columns.values())
            if fits and name != self.options.format:
                return f"if this is {name}'s own file, add --format {name}. It has"
        if field in (head.name for head in self.kinds):
            return (
                f"[feedback.{field}] is declared, and without a column it would be learned as "
                f"never happening. Add one, remove that table, or use --column {field}=NAME with "
                "one of these"
            )
        or_events = " (or, in an event log, type=NAME)" if field == "click" else ""
        return f"add it, or name one of these with --column {field}=NAME{or_events}"


def parents(name: str) -> set[str]:
    """The objects that a column such as `a.b.c` may be nested in."""
    return {name[:index] for index, mark in enumerate(name) if mark == "."}
