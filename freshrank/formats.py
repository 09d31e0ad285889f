"""The version of everything stored: user records, checkpoints and internal messages."""

from freshrank.errors import FreshrankError

FORMAT = 1


def check_format(found: int, source: str) -> None:
    if found != FORMAT:
        raise FreshrankError(
            f"{source} has format {found}, and this freshrank reads format {FORMAT}; upgrade it"
        )
