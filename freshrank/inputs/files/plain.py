"""The fast way through a block of delimited text with no quotes and a full row on each line.

One pass over the bytes finds the columns that hold nothing but whole numbers, and reads them.
Times, labels and most ids then never become text, and need none of the checks that text does.
"""

import numpy as np
import polars as pl

from freshrank.inputs.files.table import MAX_DIGITS, Piece
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel

# The most that can be said of all of a column's cells. Tidy ones need no trimming.
_UNTIDY, _TIDY, _INTEGERS = range(3)
_NEWLINE, _SPACE, _BACKSLASH, _DELETE, _ZERO, _NINE = b"\n \\\x7f09"


def parse_plain(block: str, separator: str, width: int) -> list[Piece] | None:
    """None if the block is not plain, or has no column of whole numbers."""
    if '"' in block:
        return None
    raw = (block if block.endswith("\n") else block + "\n").encode()
    characters = np.frombuffer(raw, np.uint8)
    rows = int(np.count_nonzero(characters == _NEWLINE))
    if rows * width > len(raw):
        return None
    numbers, grades = np.empty((width, rows), np.int64), np.full(width, _INTEGERS)
    if not _scan(characters, ord(separator), numbers, grades) or _INTEGERS not in grades:
        return None

    pieces = {
        column: Piece(pl.Series(numbers[column].astype(np.min_scalar_type(numbers[column].max()))))
        for column in np.flatnonzero(grades == _INTEGERS).tolist()
    }
    if others := np.flatnonzero(grades != _INTEGERS).tolist():
        texts = pl.read_csv(
            raw, separator=separator, has_header=False, infer_schema=False, columns=others
        )
        for column, cells in zip(others, texts, strict=True):
            pieces[column] = Piece(cells) if grades[column] == _TIDY else Piece.of(cells)
    return [pieces[column] for column in range(width)]


@kernel
def _scan(characters: Array, separator: int, numbers: Array, grades: Array) -> bool:
    """Whether every line has a cell for each column. The last character ends a line."""
    (width, rows), at = numbers.shape, 0
    for row in range(rows):
        for column in range(width):
            start, number = at, 0
            while characters[at] >= _ZERO and characters[at] <= _NINE:
                number = 10 * number + characters[at] - _ZERO
                at += 1
            digits = at - start
            while characters[at] != separator and characters[at] != _NEWLINE:
                at += 1
            if (characters[at] == _NEWLINE) != (column == width - 1):
                return False
            first, last = characters[start], characters[at - 1]
            if digits == at - start and 0 < digits <= (1 if first == _ZERO else MAX_DIGITS):
                numbers[column, row] = number
            else:
                visible = min(first, last) > _SPACE and max(first, last) < _DELETE
                tidy = at > start and visible and first != _BACKSLASH
                grades[column] = min(grades[column], _TIDY if tidy else _UNTIDY)
            at += 1
    return True
