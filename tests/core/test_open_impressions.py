import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.kernels.columns import gather
from freshrank.schema.features import Batch


def shown(serials):
    rows = Shown.of(np.array(serials, np.int64), Batch.blank(len(serials), 2), logged_width=1)
    rows.batch.item[:] = rows.logged[:, 0] = serials
    return rows


def serials_of(rows):
    assert rows.serial.tolist() == rows.batch.item.tolist() == rows.logged[:, 0].tolist()
    return sorted(rows.serial.tolist())


@given(st.permutations(range(60)), st.lists(st.integers(0, 6), max_size=10), st.randoms())
def test_each_row_comes_back_once_as_it_went_in(serials, sizes, random):
    waiting, expected = OpenImpressions(), []
    for size in sizes:
        added, serials = serials[:size], serials[size:]
        waiting.add(shown(added))
        expected += added
        closing = random.sample(expected, random.randint(0, len(expected)))
        expected = [serial for serial in expected if serial not in closing]

        parts, order = waiting.pop(np.array(closing, np.int64))
        popped = gather(parts) if parts else shown([])
        assert serials_of(popped) == sorted(closing)
        assert popped.serial.tolist() == [closing[index] for index in order]
        assert serials_of(waiting.all(shown([]))) == sorted(expected)
        assert len(waiting) == len(expected)
