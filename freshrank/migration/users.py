"""Users' state as format 1 stored it, made today's."""

from collections.abc import Iterable, Iterator


def upgraded(
    records: Iterable[tuple[bytes, bytes | None]], source: str
) -> Iterator[tuple[bytes, bytes | None]]:
    """Records of a changelog, in today's format. The two formats have one layout."""
    return iter(records)
