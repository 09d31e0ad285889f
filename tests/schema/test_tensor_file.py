import numpy as np
import safetensors.numpy

from freshrank.schema.tensor_file import TensorFile


def test_the_pieces_are_the_very_bytes_that_the_library_writes():
    arrays = {
        "wide.values": np.arange(7, dtype=np.uint8),
        "wide.rows": np.int32([3, -1]),
        "empty": np.zeros(0, np.int32),
        "matrix": np.eye(2),
    }
    file = b"".join(TensorFile(arrays))
    assert file == safetensors.numpy.save(arrays)


def test_no_array_is_copied():
    array = np.zeros(100, np.uint8)
    assert np.shares_memory([*TensorFile({"array": array})][-1], array)
