"""The `log` settings. They are kept apart from the readers, which import polars."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

FormatName = Literal["kuairand", "movielens"]
EventType = Literal["impression", "click", "dislike", "ignore"]

CONTEXT = "context."
FLAT_FIELDS = ("user", "item", "ts", "click", "dislike", "position")
EVENT_FIELDS = ("type", "user", "item", "items", "ts", "id", "impression", "position")
_FIELDS = (*dict.fromkeys(FLAT_FIELDS + EVENT_FIELDS), "item_key", "user_key")


class LogOptions(BaseModel):
    """Names and words are kept in lower case, as a file's headers are."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    format: FormatName | None = None
    """Read a publisher's own files: `kuairand` or `movielens`."""
    columns: dict[str, str] = {}
    """The column that holds each field, as in { user = "uid", context.tab = "page" }."""
    types: dict[str, EventType] = {}
    """What an event log's own words mean, as in { view = "impression", login = "ignore" }."""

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
        columns = {name.strip().lower(): column.strip().lower() for name, column in given.items()}
        for name, column in columns.items():
            if name not in _FIELDS and not (name.startswith(CONTEXT) and name != CONTEXT):
                raise ValueError(
                    f"{name!r} is not a field; put one of {', '.join(_FIELDS)} or context.NAME "
                    "on the left, and your column on the right"
                )
            if not column:
                raise ValueError(f"{name!r} needs the name of a column")
        return columns

    @field_validator("types")
    @classmethod
    def _lower_types(cls, given: dict[str, EventType]) -> dict[str, EventType]:
        return {word.strip().lower(): meaning for word, meaning in given.items()}
