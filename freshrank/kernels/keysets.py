"""A set of keys for use inside one kernel: an array of zeros, filled by open addressing.

Keys are hashes already, and 0 is never one. For a set that lasts or grows, see `key_index`.
"""

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import routine


@routine
def cells_for(keys: int) -> int:
    """A length of array that so many keys leave at least half empty."""
    cells = 2
    while cells < 2 * keys:
        cells *= 2
    return cells


@routine
def cell_of(cells: Array, key: int) -> int:
    """Where the key is, or else the empty cell where it belongs."""
    cell = key & (len(cells) - 1)
    while cells[cell] and cells[cell] != key:
        cell = (cell + 1) & (len(cells) - 1)
    return cell
