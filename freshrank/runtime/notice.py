"""Notices, which reports carry and `status` and the dashboard show."""

import msgspec


class Notice(msgspec.Struct, frozen=True):
    """Something that happened once, and that an operator should know of."""

    at_ms: int
    text: str
