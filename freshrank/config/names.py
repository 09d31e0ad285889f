"""The tree of setting names, and the likeliest meaning of a name that is not in it."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel

Name = tuple[str, ...]  # such as ("security", "username")


class Setting(NamedTuple):
    """One key of the settings, or one section."""

    name: Name
    default: Any
    description: str
    is_section: bool


def walk(section: type, above: Name = ()) -> Iterator[Setting]:
    """Every key of a pydantic model or a dataclass. A section comes just before its own keys."""
    for key, annotation, default, description in _fields(section):
        # A table of the user's own names, such as `feedback`, has no keys to list.
        choices = () if get_origin(annotation) is dict else (annotation, *get_args(annotation))
        inner = next(filter(_is_section, choices), None)
        yield Setting((*above, key), default, " ".join(description.split()), inner is not None)
        if inner:
            yield from walk(inner, (*above, key))


def keys_of_entries(root: type, table: str) -> list[str]:
    """For a table of tables with the user's own names, such as `feedback`, the keys of each."""
    for key, annotation, _, _ in _fields(root):
        if key == table and get_origin(annotation) is dict:
            entries = filter(_is_section, get_args(annotation))
            return [setting.name[0] for entry in entries for setting in walk(entry)]
    return []


def likeliest(root: type, wrong: Name) -> Name | None:
    """A key is either misspelt or in the wrong section."""
    names = [setting.name for setting in walk(root)]
    key = wrong[-1].lower().replace("-", "_")
    siblings = {name[-1]: name for name in names if name[:-1] == wrong[:-1]}
    joined = {"_".join(name): name for name in names}
    anywhere = {name[-1]: name for name in sorted(names, key=len)[::-1]}
    for text, choices, cutoff in (  # the surest first
        (key, siblings, 0.85),
        (key, joined, 1),
        (key, siblings, 0.65),
        ("_".join((*wrong[:-1], key)), joined, 0.9),
        (key, anywhere, 1),
        (key, siblings, 0.6),
        ("_".join((*wrong[:-1], key)), joined, 0.85),
        (key, anywhere, 0.7),
    ):
        if close := get_close_matches(text, choices, 1, cutoff):
            return choices[close[0]]
    return None


def _is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and (
        is_dataclass(annotation) or issubclass(annotation, BaseModel)
    )


def _fields(section: type) -> Iterator[tuple[str, Any, Any, str]]:
    if issubclass(section, BaseModel):
        for key, info in section.model_fields.items():
            default = info.get_default(call_default_factory=True)
            yield key, info.annotation, default, info.description or ""
    elif is_dataclass(section):
        defaults = section()
        for field in fields(section):
            yield field.name, field.type, getattr(defaults, field.name), ""
