import io

import numpy as np
import pytest
import safetensors.numpy

from freshrank.schema.tensor_file import TensorFile, read_arrays


def test_the_pieces_are_the_very_bytes_that_the_library_writes():
    arrays = {
        "wide.values": np.arange(7, dtype=np.uint8),
        "wide.rows": np.int32([3, -1]),
        "empty": np.zeros(0, np.int32),
        "matrix": np.eye(2),
    }
    file = b"".join(TensorFile(arrays))
    assert file == safetensors.numpy.save(arrays)
    np.testing.assert_equal(found := read_arrays(io.BytesIO(file)), arrays)
    assert all(found[name].dtype == arrays[name].dtype for name in arrays)
    with pytest.raises(ValueError, match=r"ends within the array wide\.values"):
        read_arrays(io.BytesIO(file[:-1]))


def test_no_array_is_copied():
    array = np.zeros(100, np.uint8)
    assert np.shares_memory([*TensorFile({"array": array})][-1], array)
