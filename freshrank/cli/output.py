"""The terminal. Results go to stdout, everything else to stderr, and ids are never markup."""

from collections.abc import Iterable

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

out = Console(markup=False, emoji=False, highlight=False)
notes = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise drive the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        notes.print(printable(warning))


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def progress_bar() -> Progress:
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=notes)


def figure(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def counts(by_name: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in by_name.items() if count) or "none"


def with_attributes(items: float | None, users: float | None) -> str:
    return f"{figure(items, '.1%')} of shown items and {figure(users, '.1%')} of users have some"
