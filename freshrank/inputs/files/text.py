"""UTF-8 text, in blocks of whole lines that know their line numbers."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import polars as pl

from freshrank.errors import FreshrankError

FORMATS = "CSV, TSV, Parquet or JSON Lines"
BLOCK_CHARACTERS = 4 << 20
_LONGEST_LINE = 16 << 20


def lines_of(block: str) -> pl.Series:
    """Without their ends."""
    return pl.Series([block.removesuffix("\n")]).str.split("\n").explode()


class Text:
    """A stream of UTF-8 text that counts its lines, and names that of a bad byte."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path = path
        self.line = 1  # the number of the next one
        # Bad bytes get through the decoder, so that `_checked` can tell which line they are on.
        self._stream = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        self._ahead = ""

    def peek(self, size: int) -> str:
        """The next `size` characters or more, which stay unread."""
        if len(self._ahead) < size:
            self._ahead = self._checked(self._ahead + self._stream.read(size))
        return self._ahead

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The number of each block's first line, and its text."""
        while True:
            first, block = self.line, self._take(BLOCK_CHARACTERS)
            if not block:
                return
            yield first, block

    def lines(self) -> Iterator[str]:
        return iter(lambda: self._take(1), "")

    def _take(self, size: int) -> str:
        """Up to the end of the line that holds the `size`-th character."""
        text = self._ahead + self._stream.read(max(size - len(self._ahead), 0))
        if not (end := text.find("\n", size - 1) + 1):
            rest = self._stream.readline(_LONGEST_LINE)
            if len(rest) == _LONGEST_LINE:
                raise FreshrankError(
                    f"{self._location(text, len(text))}: the line has over {_LONGEST_LINE:,} "
                    "characters; write one row on each line"
                )
            text += rest
            end = len(text)
        taken, self._ahead = self._checked(text[:end]), text[end:]
        self.line += taken.count("\n")
        return taken

    def _checked(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            byte = text[error.start].encode(errors="surrogateescape")[0]
            raise FreshrankError(
                f"{self._location(text, error.start)}: byte {byte:#04x} is not UTF-8; "
                f"save the file as {FORMATS}, with text in UTF-8"
            ) from error
        if (index := text.find("\0")) >= 0:
            raise FreshrankError(
                f"{self._location(text, index)}: a NUL byte is not text; save the file as UTF-8"
            )
        return text

    def _location(self, text: str, index: int) -> str:
        line = self.line + text.count("\n", 0, index)
        return f"{self.path}, line {line}"
