"""`freshrank init`."""

from freshrank.config.reading import FILE
from freshrank.config.template import template
from freshrank.errors import FreshrankError


def init() -> None:
    """Write a commented freshrank.toml, with every setting, into this folder."""
    text = template()
    try:
        with FILE.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise FreshrankError(f"{FILE} already exists; move it away to get a new one") from None
    print(f"Wrote {FILE.absolute()}")
