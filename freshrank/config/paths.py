"""Paths into a decoded record: `viewer.id`, `cards[0].id`, `cards[].id`."""

import re
from collections.abc import Sequence

_PATH = re.compile(r"[^.\[\]]+(\[\d*\])*(\.[^.\[\]]+(\[\d*\])*)*")
_STEP = re.compile(r"([^.\[\]]+)|\[(\d*)\]")
_Step = str | int | None  # a field, an index in a list, or every index


class Path:
    """A parsed path, which finds its value in a record."""

    def __init__(self, text: str) -> None:
        if not _PATH.fullmatch(text):
            raise ValueError(
                f"{text!r} is not a path; write it like viewer.id, cards[0].id or cards[].id"
            )
        self.text = text
        self._steps: list[_Step] = [
            name or (int(index) if index else None) for name, index in _STEP.findall(text)
        ]

    def find(self, record: dict[str, object]) -> object:
        """None if it leads nowhere. A field whose own name has dots in it is found too."""
        return record[self.text] if self.text in record else _walk(record, self._steps)


def _walk(value: object, steps: Sequence[_Step]) -> object:
    for done, step in enumerate(steps, 1):
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, dict) else None
        elif not isinstance(value, list):
            return None
        elif step is None:
            return [_walk(one, steps[done:]) for one in value]
        else:
            value = value[step] if step < len(value) else None
    return value
