"""The flags that belong to no one command: `--version`, and `--config`, which all of them take."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from freshrank.config.reading import FILE, FILE_VARIABLE

Config = Annotated[
    Path | None,
    Option(metavar="FILE", help=f"The settings. [default: ${FILE_VARIABLE}, or {FILE}]"),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"freshrank {version('freshrank')}")
        raise Exit


Version = Annotated[
    bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
]


def before_any_command(config: Config = None, _: Version = False) -> None:
    _use(config)


def with_config(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def configured(config: Path | None = None, **flags: Any) -> None:
        _use(config)
        command(**flags)

    own = inspect.signature(command)
    added = inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Config
    )
    configured.__signature__ = own.replace(parameters=[*own.parameters.values(), added])  # type: ignore[attr-defined]
    configured.__annotations__ = {**command.__annotations__, "config": Config}
    return configured


def _use(config: Path | None) -> None:
    if config is not None:
        os.environ[FILE_VARIABLE] = str(config)  # which the processes that it starts inherit
