"""The text behind the hashed tokens that this process has made, for explanations alone."""

import struct

from freshrank.schema.tokens import FIELD_MASK, NUMBER, VALUE_MASK

MAX_FIELDS = 2000
MAX_VALUES = 200_000
MAX_VALUES_OF_A_FIELD = 20_000  # so that titles cannot crowd out topics
_MAX_LENGTH = 60


class Vocabulary:
    """The first come stay. Past a cap, a token is named by its hash."""

    def __init__(self) -> None:
        self._fields: dict[int, str] = {}
        self._values: dict[int, dict[int, str]] = {}
        self._size = 0

    def note(self, token: int, field: str, value: str | None = None) -> None:
        """A number needs no `value`: its token holds it."""
        key = token & FIELD_MASK
        if key not in self._fields:
            if len(self._fields) >= MAX_FIELDS:
                return
            self._fields[key] = _short(field)
        values = self._values.setdefault(key, {})
        has_room = self._size < MAX_VALUES and len(values) < MAX_VALUES_OF_A_FIELD
        if value is not None and has_room and token not in values:
            values[token] = _short(value)
            self._size += 1

    def field(self, token: int, side: str) -> str:
        key = token & FIELD_MASK
        return self._fields.get(key, f"{side}.#{key >> VALUE_MASK.bit_length():x}")

    def name(self, token: int, side: str) -> str:
        """`≈` marks a number, which the model knows only by its quantile."""
        key, field = token & FIELD_MASK, self.field(token, side)
        if token & NUMBER:
            rank = (token & VALUE_MASK) - (1 << 31)
            (size,) = struct.unpack("<f", struct.pack("<i", abs(rank)))
            return f"{field}≈{size if rank >= 0 else -size:g}"
        return f"{field}={self._values.get(key, {}).get(token, f'#{token & VALUE_MASK:x}')}"


def _short(text: str) -> str:
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 1]}…"


VOCABULARY = Vocabulary()  # one for the process, like the cache of tokens that fills it
