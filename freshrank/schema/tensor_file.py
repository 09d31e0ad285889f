"""Writes the safetensors format without copying: the library's `save` holds its input thrice."""

from collections.abc import Mapping

import msgspec

from freshrank.kernels.columns import Array, as_bytes

_KINDS = {"u": "U", "i": "I", "f": "F"}


def pieces(arrays: Mapping[str, Array]) -> list[memoryview]:
    """End to end, these are the file: the length of a JSON header, the header, and the arrays."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # each stays aligned
    entries, end = {}, 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        dtype = f"{_KINDS[array.dtype.kind]}{8 * array.itemsize}"
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    opening = memoryview(len(header).to_bytes(8, "little") + header)
    return [opening, *(as_bytes(arrays[name]).data for name in names)]
