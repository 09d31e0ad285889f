"""From any nested values to the flat ones that a message can hold."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from freshrank.inputs.mapping.columns import as_json, encoded, opened
from freshrank.messages import MAX_MESSAGE_BYTES, Attributes
from freshrank.schema.declared import Declared, vector_of
from freshrank.schema.spelling import normal_name

SEVERAL = "|"  # separates the values in one cell of a table
MAX_BYTES = MAX_MESSAGE_BYTES - 16 * 1024  # leaves room in a message for its ids and names
_MAX_DEPTH = 8
_NESTED = "holds objects or lists within a list; map a path into it, such as tags[].name"
_INFINITE = "is infinite; write a finite number"
_NO_VECTOR = "is declared as a vector, but is no list of finite numbers, or is too long"


class LeftOut(NamedTuple):
    """A value that is not kept."""

    name: str
    why: str  # which quotes no value, since a deployment logs it
    fault: str = ""  # if a table is refused for it, in what words


class Flattener:
    """Fills objects, and says what it has left out of them."""

    def __init__(self, declared: Declared, is_tabular: bool, lengths: dict[str, int]) -> None:
        """`lengths` remembers that of each vector."""
        self._declared, self._is_tabular, self._lengths = declared, is_tabular, lengths

    def add_column(
        self, objects: list[Attributes], name: str, values: list[Any]
    ) -> Iterator[tuple[int, LeftOut]]:
        """Give each object its value. Without a name, that must be an object itself."""
        for at, (own, value) in enumerate(zip(objects, values, strict=True)):
            if name and self._is_plain(value):
                own[name] = value
            elif value is not None:
                for one in self._add(own, name, value if name else opened(value), _MAX_DEPTH):
                    yield at, one

    def trim(self, own: Attributes) -> Iterator[LeftOut]:
        """Drop each bad vector, and then the largest values until the rest fit."""
        declared = self._declared
        for name in (
            [x for x in own if normal_name(x) in declared.vectors] if declared.vectors else ()
        ):
            if fault := declared.fault("", {name: own[name]}):
                del own[name]
                yield LeftOut(name, _NO_VECTOR, f"cannot be kept: {fault}")
            elif self._is_tabular and (size := len(vector_of(own[name]))):
                usual = self._lengths.setdefault(name, size)
                why = (
                    f"has {size} numbers, but the rows before it have {usual}; give all one length"
                )
                yield from [LeftOut(name, why, why)] if size != usual else ()
        while fault := declared.fault("the row", own) or _too_large(own):
            alone = (name for name in own if declared.fault("", {name: own[name]}))
            name = next(alone, None) or max(own, key=lambda name: (len(encoded(own[name])), name))
            del own[name]
            yield LeftOut(name, why := f"cannot be kept: {fault}", why)

    def _is_plain(self, value: Any) -> bool:
        """The usual case, in which `_add` would change nothing."""
        if type(value) is str and self._is_tabular:
            return SEVERAL not in value and value == value.strip() and value not in ("", r"\N")
        return type(value) in (str, int, bool)

    def _add(self, own: Attributes, name: str, value: Any, depth: int) -> Iterator[LeftOut]:
        if isinstance(value, list) and value and all(map(_is_pair, value)):
            value = {str(one["name"]): one["value"] for one in value}
        if isinstance(value, dict) and depth:
            for key, inner in value.items():
                key = str(key).strip().lower() if self._is_tabular else str(key)
                yield from self._add(own, f"{name}.{key}" if name else key, inner, depth - 1)
            return
        parts = list(map(as_json, value)) if isinstance(value, list) else [as_json(value)]
        types = set(map(type, parts))
        if not name:
            why = "is no object; give it a name, as in { tab = PATH }"
            yield from [LeftOut(name, why)] if any(parts) else ()
        elif types & {dict, list}:
            yield LeftOut(name, _NESTED)
        elif float in types and not all(math.isfinite(x) for x in parts if type(x) is float):
            yield LeftOut(name, _INFINITE, _INFINITE)
        elif self._is_tabular and not self._declared.holds(name):
            pieces = (y for x in parts for y in (x.split(SEVERAL) if type(x) is str else [x]))
            parts = [x.strip() if type(x) is str else x for x in pieces]
            if parts := [x for x in parts if x not in (None, "", r"\N")]:
                own[name] = parts if len(parts) > 1 else parts[0]
        elif parts and parts != [None]:
            own[name] = parts if isinstance(value, list) else parts[0]


def _is_pair(value: Any) -> bool:
    name = value.get("name") if isinstance(value, dict) and "value" in value else None
    return isinstance(name, str | int)


def _too_large(own: Attributes) -> str | None:
    size = len(encoded(own).encode())
    return (
        f"the row's values take {size:,} bytes; keep to {MAX_BYTES:,}" if size > MAX_BYTES else None
    )
