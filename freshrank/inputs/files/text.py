"""UTF-8 text, in blocks of whole lines that know their line numbers."""

import io
from collections.abc import Iterator
from itertools import chain, repeat
from typing import IO

import numpy as np

from freshrank.errors import FreshrankError

FORMATS = "CSV, TSV, Parquet or JSON Lines"
BLOCK_CHARACTERS = 8 << 20
_LONGEST_LINE = 16 << 20


class Text:
    """A stream of text that counts its lines, and names that of a bad byte."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, self.line = name, 1  # the number of the next one
        # Bad bytes get through the decoder, so that `_take` can tell which line they are on.
        self._stream = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")

    def blocks(self, share: float = 1) -> Iterator[tuple[int, bytes]]:
        """The number of each block's first line, and its bytes. Every line ends in a line feed."""
        # The first is short, since a reader may want no more than a look.
        for size in chain([BLOCK_CHARACTERS // 32], repeat(int(share * BLOCK_CHARACTERS))):
            first, block = self.line, self._take(size)
            if not block:
                return
            yield first, block

    def lines(self) -> Iterator[str]:
        return iter(lambda: self._take(0).decode(), "")

    def _take(self, size: int) -> bytes:
        text = self._stream.read(size) + (rest := self._stream.readline(_LONGEST_LINE))
        try:
            block, at = text.encode(), text.find("\0")
            problem = "a NUL byte is not text; save the file as UTF-8"
        except UnicodeEncodeError as error:
            at, byte = error.start, text[error.start].encode(errors="surrogateescape")[0]
            problem = f"byte {byte:#04x} is not UTF-8; save the file as {FORMATS}, in UTF-8"
        if at < 0 and len(rest) == _LONGEST_LINE:
            at, problem = len(text), f"the line has over {_LONGEST_LINE:,} characters"
        if at >= 0:
            raise FreshrankError(
                f"{self.name}, line {self.line + text.count(chr(10), 0, at)}: {problem}"
            )
        block += b"\n" if block and not block.endswith(b"\n") else b""
        self.line += count_of("\n", block)
        return block


def count_of(mark: str, block: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(mark)))
