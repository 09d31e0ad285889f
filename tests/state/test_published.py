import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels.columns import Ragged
from freshrank.schema.keys import keys_of
from freshrank.state.published import LIST, Listed, Published


def keys(numbers):
    return keys_of(map(str, numbers))


def put(index, users, offsets, items=None, **columns):
    lists = np.zeros(len(users), LIST)
    lists["offset"] = offsets
    for name, values in columns.items():
        lists[name] = values
    held = Ragged.of([keys(own) for own in items or [[]] * len(users)])
    index.put(Listed(keys(users), np.array(list(users), object), lists, held))


lists = st.none() | st.lists(st.integers(0, 30), max_size=6)
batches = st.lists(st.dictionaries(st.integers(0, 150), lists, min_size=1, max_size=60))


@given(batches, st.sets(st.integers(0, 30), max_size=4))
def test_the_holders_of_an_item_are_among_the_latest_lists(batches, removed):
    index, latest, offset = Published(cap=1000), {}, 0
    for batch in batches:
        for user, items in batch.items():
            latest[user], offset = (offset, items), offset + 1
        gone = [user for user in batch if batch[user] is None]
        users = [user for user in batch if user not in gone]
        index.drop(keys(gone), np.array([latest[user][0] for user in gone]))
        put(index, users, [latest[user][0] for user in users], [batch[user] for user in users])
    standing, holds = (
        {u: one for u, one in latest.items() if one[1] is not None},
        index.holders(keys(removed)),
    )
    assert dict(zip(index.names[holds], index.lists["offset"][holds], strict=True)) == {
        user: at for user, (at, items) in standing.items() if removed & set(items)
    }
    assert len(index) == len(standing)


def test_an_earlier_record_changes_nothing():
    index = Published(cap=10)
    put(index, ["ann"], [7], [["new"]])
    put(index, ["ann"], [5], [["old"]])
    index.drop(keys(["ann"]), np.array([6]))
    assert index.get(keys(["ann", "bob"]))["offset"].tolist() == [7, -1]
    assert not index.holders(keys(["old"])).any()


def test_the_lists_of_the_most_recently_active_users_come_first():
    index = Published(cap=10)
    put(index, range(5), range(5), as_of=[1, 3, 9, 2, 9])
    index.drop(keys([4]), 4)
    chosen = np.arange(5) != 2
    assert [index.most_recent(chosen, n).tolist() for n in (1, 2, 9)] == [[1], [1, 3], [1, 3, 0]]


def test_past_the_cap_the_idlest_users_lists_must_go():
    index = Published(cap=10)
    put(index, range(10), range(10), as_of=range(10, 0, -1))
    assert not len(index.unfit())
    put(index, [10], [10], as_of=11)
    assert index.unfit().tolist() == [8, 9]
