"""Writes the safetensors format as a stream, since the library's `save` holds a file thrice."""

from collections.abc import Iterator

import msgspec
import numpy as np

from freshrank.kernels.columns import Array, as_bytes
from freshrank.kernels.slices import Sliced, SlicedSnapshot

_KINDS = {"u": "U", "i": "I", "f": "F"}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class TensorFile:
    """A file of `size` bytes, in pieces: the length of a JSON header, the header, the arrays."""

    def __init__(self, arrays: SlicedSnapshot) -> None:
        forms = {name: _form(array) for name, array in arrays.items()}
        names = sorted(forms, key=lambda name: (-forms[name].itemsize, name))  # each stays aligned
        entries, end = {}, 0
        for name in names:
            form = forms[name]
            start, end = end, end + form.nbytes
            dtype = f"{_KINDS[form.dtype.kind]}{8 * form.itemsize}"
            entries[name] = _Entry(dtype, form.shape, (start, end))
        header = msgspec.json.encode(entries)
        header += b" " * (-len(header) % 8)
        self._opening = len(header).to_bytes(8, "little") + header
        self._arrays = [arrays[name] for name in names]
        self.size = len(self._opening) + end

    def __iter__(self) -> Iterator[memoryview]:
        yield memoryview(self._opening)
        for array in self._arrays:
            for part in array if isinstance(array, Sliced) else [array]:
                yield as_bytes(part).data


def _form(array: Array | Sliced) -> Array:
    """An array of that type and shape."""
    return np.broadcast_to(np.uint8(0), array.nbytes) if isinstance(array, Sliced) else array
