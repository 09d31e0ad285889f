"""`freshrank init`."""

from freshrank.config.reading import settings_file
from freshrank.config.template import template
from freshrank.errors import FreshrankError


def init() -> None:
    """Write a commented freshrank.toml, with every setting, here or at --config."""
    path, text = settings_file(), template()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise FreshrankError(f"{path} already exists; move it away to get a new one") from None
    print(f"Wrote {path.absolute()}")
