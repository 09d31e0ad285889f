"""The flags that several commands share. One that is not given falls back to the settings."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from freshrank.models.options import ModelName

Kafka = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The broker. [default: 127.0.0.1:9092]")
]
Prefix = Annotated[str | None, Option(help="Begins the name of every topic, group and id.")]
Model = Annotated[str | None, Option(metavar="|".join(get_args(ModelName)), help="The ranker.")]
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
    Path, Argument(help="A flat log with the columns user, item, ts and click.", metavar="LOG")
]
Items = Annotated[Path | None, Option(metavar="FILE", help="Item attributes.")]
Users = Annotated[Path | None, Option(metavar="FILE", help="User attributes.")]
Context = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Use this column as context. Repeat it, or separate by commas."),
]
