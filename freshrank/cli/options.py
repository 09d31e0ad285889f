"""The flags that several commands share. One that is not given falls back to the settings."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from freshrank.config.logs import FormatName
from freshrank.config.mapping.paths import MATCHING
from freshrank.errors import FreshrankError

Kafka = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The broker. [default: 127.0.0.1:9092]")
]
Prefix = Annotated[str | None, Option(help="Begins the name of every topic, group and id.")]
Model = Annotated[str | None, Option(metavar="ftrl|wide-deep|dfn|MODULE:CLASS", help="The ranker.")]
Device = Annotated[
    str | None, Option(metavar="auto|cpu|cuda", help="Where to train. [default: auto]")
]
Window = Annotated[
    str | None,
    Option(metavar="DURATION", help="How long an impression waits for feedback. [default: 60s]"),
]
FeedbackDelay = Annotated[
    str | None,
    Option(metavar="DURATION", help="How long after a row its feedback happens. [default: 10s]"),
]
Seed = Annotated[int | None, Option(help="Decides everything random. [default: 0]")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Log = Annotated[
    Path,
    Argument(help="A flat log (user, item, ts, click), an event log or a dump.", metavar="LOG"),
]
Items = Annotated[Path | None, Option(metavar="FILE", help="Item attributes.")]
Users = Annotated[Path | None, Option(metavar="FILE", help="User attributes.")]
Context = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Use this column as context. Repeat it, or separate by commas."),
]
Baseline = Annotated[
    str | None, Option(metavar="COLUMN", help="Compare with your own ranker's logged scores.")
]
Format = Annotated[
    str | None,
    Option("--format", metavar="NAME", help=f"A known format: {', '.join(get_args(FormatName))}."),
]
Header = Annotated[
    str | None, Option(metavar="NAME,NAME", help="The columns' names, for a log with no header.")
]
Column = Annotated[
    list[str] | None,
    Option(metavar="FIELD=COLUMN", help="Where a field is, as in user=uid or 'click=rating>=4'."),
]
Type = Annotated[
    list[str] | None,
    Option("--type", metavar="WORD=TYPE", help="What an event log's type means, as in tap=click."),
]


def split_commas(given: list[str] | None) -> list[str]:
    """A pattern may hold commas, so a flag that has one is left whole."""
    parts = ([text] if MATCHING in text else text.split(",") for text in given or [])
    return [part.strip() for own in parts for part in own]


def log_flags(
    file_format: str | None,
    columns: list[str] | None,
    types: list[str] | None,
    header: str | None = None,
) -> dict[str, object] | None:
    """The `log` settings that these flags give; the rest of that section still holds."""
    flags = {
        "format": file_format,
        "columns": _pairs(columns, "--column user=uid"),
        "types": {word: x.lower() for word, x in _pairs(types, "--type tap=click").items()},
        "header": header and split_commas([header]),
    }
    return {name: value for name, value in flags.items() if value} or None


def _pairs(given: list[str] | None, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in split_commas(given):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise FreshrankError(f"{pair!r} has no '='; write it like {example}")
        if pairs.setdefault(name, value) != value:
            raise FreshrankError(f"{name!r} is given as both {pairs[name]!r} and {value!r}")
    return pairs
