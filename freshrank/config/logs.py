"""The `[log]` settings: where a file's fields are, and what its words mean."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from freshrank.config.mapping import Unit
from freshrank.config.mapping.paths import parse_path
from freshrank.config.mapping.presets import FileFormat
from freshrank.schema.heads import Heads

FormatName = Literal[FileFormat, "sources"]

CONTEXT = "context."
FLAT_FIELDS = ("user", "item", "ts", "click", "dislike", "position")
EVENT_FIELDS = (
    "type",
    "user",
    "item",
    "items",
    "ts",
    "id",
    "impression",
    "position",
    "value",
    "undo",
)
_FIELDS = (*dict.fromkeys(FLAT_FIELDS + EVENT_FIELDS), "propensity", "item_key", "user_key")

_IN_PYTHON = {
    "--column": 'Learner(log={"columns": {FIELD: NAME}})',
    "--type": 'Learner(log={"types": {WORD: TYPE}})',
    "--format": 'Learner(log={"format": NAME})',
    "--header": 'Learner(log={"header": [NAME]})',
    "--context": "learn(log, context=[NAME])",
}


class LogOptions(BaseModel):
    """How a log's columns and words are read."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    format: FormatName | None = None
    """A known format: `metarank`, `segment`, `rudderstack`, `personalize`, `debezium`, `mind`,
    `recbole`, `kuairand` or `movielens`. With `sources`, the file is a dump of your topics."""
    columns: dict[str, str] = {}
    """The column that holds each field, as in { user = "uid", click = "rating >= 4" }."""
    types: dict[str, str] = {}
    """What an event log's own words mean, as in { view = "impression", login = "ignore" }."""
    header: tuple[str, ...] = ()
    """The names of the columns, for a log that has no header."""
    ts_unit: Unit | None = None
    """The unit of a numeric time: `s`, `ms`, `us` or `ns`. Unset, the numbers' size tells it."""
    ts_format: str | None = None
    """How a time is written if not in ISO 8601, as in `%d/%m/%Y %H:%M`."""

    @field_validator("columns", mode="before")
    @classmethod
    def _flatten_context(cls, given: Any) -> Any:
        """TOML reads `context.tab = "page"` as a table."""
        if not isinstance(given, dict) or not isinstance(given.get("context"), dict):
            return given
        nested = {CONTEXT + name: column for name, column in given["context"].items()}
        return nested | {name: column for name, column in given.items() if name != "context"}

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, given: dict[str, str]) -> dict[str, str]:
        columns = {name.strip().lower(): column.strip() for name, column in given.items()}
        for name, column in columns.items():
            if not column:
                raise ValueError(f"{name!r} needs the name of a column")
            parse_path(column)
        return columns

    def check_names(self, heads: Heads) -> None:
        """Every field and every meaning must be freshrank's own, or a declared kind of feedback."""
        kinds = [head.name for head in heads]
        fields, meanings = [*dict.fromkeys([*_FIELDS, *kinds])], ["impression", *kinds, "ignore"]
        for name in self.columns:
            if name not in fields and not (name.startswith(CONTEXT) and name != CONTEXT):
                raise ValueError(
                    f"log.columns: {name!r} is not a field; put one of {', '.join(fields)} or "
                    "context.NAME on the left, and your column on the right. A further kind of "
                    "feedback needs its [feedback.NAME]"
                )
        for word, meaning in self.types.items():
            if meaning not in meanings:
                raise ValueError(
                    f"log.types.{word}: {meaning!r} is none of {', '.join(meanings)}. A further "
                    "kind of feedback needs its [feedback.NAME]"
                )


def for_python(message: str) -> str:
    """A message about a log, with the keyword for each flag that it names."""
    named = [f"{flag} is {keyword}" for flag, keyword in _IN_PYTHON.items() if flag in message]
    return f"{message} (In Python, {', and '.join(named)}.)" if named else message
