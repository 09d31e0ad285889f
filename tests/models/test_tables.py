import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.kernels import tables
from freshrank.models.registry import build_model
from freshrank.schema.features import Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN

RECORD = np.dtype([("key", "<i4"), ("sums", "<f4", (2,))])


def table_with(rows, keys):
    table = tables.ArrayTable((8, 2), RECORD)
    table.values["key"][rows], table.dirty[rows] = np.array(keys)[:, None], tables.CHANGED
    return {"table": table}


def keys_and_marks(named):
    return named["table"].values["key"][:, 1].tolist(), named["table"].dirty.tolist()


def test_a_delta_keeps_the_other_rows_and_a_whole_snapshot_blanks_them():
    copied, replica = tables.snapshot(table_with([1, 7], [10, 70])), table_with([1, 2], [5, 20])
    tables.load(replica, copied, whole=False)
    assert keys_and_marks(replica) == ([0, 10, 20, 0, 0, 0, 0, 70], [0, 1, 2, 0, 0, 0, 0, 1])
    tables.load(replica, copied, whole=True)
    assert keys_and_marks(replica) == ([0, 10, 0, 0, 0, 0, 0, 70], [0, 1, 0, 0, 0, 0, 0, 1])


def test_rows_that_do_not_fit_are_refused():
    copied = tables.snapshot(table_with([1, 7], [10, 70]))
    with pytest.raises(IndexError):
        tables.load(table_with([], []), copied | {"table.rows": np.int32([1, 8])}, whole=False)
    with pytest.raises(ValueError):
        tables.load(table_with([], []), copied | {"table.rows": np.int32([1, 2, 3])}, whole=False)


def delta_bytes(name, table_rows, earlier, changed):
    """Of the delta for `changed` impressions of new users and items, after `earlier` ones."""
    deep = {"counter_rows": table_rows, "embedding_rows": table_rows}
    settings = load_settings(model=name, wide={"rows": table_rows}, deep=deep)
    model = build_model(settings, "cpu")
    # A network's dense layers are one row, whose size no table affects.
    served = {
        name: one for name, one in model.tables().items() if one.served and len(one.dirty) > 1
    }
    for first, count in ((1, earlier), (1_000_000, changed)):
        batch, rows = Batch.blank(count, settings.history), np.arange(count).repeat(2)
        batch.item[:] = batch.views.facts["user"] = first + np.arange(count)
        operation = np.tile(np.int8([Operation.PREDICT, Operation.LEARN]), count)
        schedule = Schedule(operation, rows, np.ones((len(rows), len(BUILT_IN)), np.float32))
        model.learn(batch, np.zeros((count, model.logged_width), np.float32), schedule)
        model.flush()
        delta = tables.snapshot(served, tables.CHANGED)
        tables.mark_shipped(served, delta)
    return sum(array.nbytes for array in delta.values())


@pytest.mark.parametrize("name", ["ftrl", "wide-deep"])
def test_a_delta_grows_with_the_changed_rows_and_not_with_the_tables(name):
    one, two, three = (delta_bytes(name, 1 << 16, 128, rows) for rows in (128, 256, 384))
    assert three - two == pytest.approx(two - one, rel=0.05)
    assert two - one > 128 * 3 * 16  # a weight for each user, each item and their cross
    assert delta_bytes(name, 1 << 20, 4096, 128) == pytest.approx(one, rel=0.02)


def test_touching_changes_no_row_and_no_mark():
    table = tables.ArrayTable(200, np.float32)
    table.values[64], table.dirty[64] = 7, tables.SHIPPED
    tables.touch({"table": table})
    assert table.values.nonzero()[0].tolist() == table.dirty.nonzero()[0].tolist() == [64]
