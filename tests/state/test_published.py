import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels.columns import Ragged
from freshrank.schema.events import keys_of
from freshrank.state.published import LIST, Flag, Published


def keys(numbers):
    return keys_of(map(str, numbers))


def put(index, users, offsets, items=None, **columns):
    lists = np.zeros(len(users), LIST)
    lists["offset"] = offsets
    for name, values in columns.items():
        lists[name] = values
    index.put(keys(users), lists, Ragged.of([keys(own) for own in items or [[]] * len(users)]))


lists = st.none() | st.lists(st.integers(0, 30), max_size=6)
batches = st.lists(st.dictionaries(st.integers(0, 150), lists, min_size=1, max_size=60))


@given(batches, st.sets(st.integers(0, 30), max_size=4))
def test_the_unfit_lists_are_the_latest_that_hold_a_removed_item(batches, removed):
    index, latest, offset = Published(cap=1000), {}, 0
    for batch in batches:
        for user, items in batch.items():
            latest[user], offset = (offset, items), offset + 1
        gone = [user for user in batch if batch[user] is None]
        users = [user for user in batch if user not in gone]
        index.drop(keys(gone), np.array([latest[user][0] for user in gone]))
        put(index, users, [latest[user][0] for user in users], [batch[user] for user in users])
    index.flag_holders(keys(removed))
    standing = sorted(one for one in latest.values() if one[1] is not None)
    assert index.unfit().tolist() == [at for at, items in standing if removed & set(items)]
    assert len(index) == len(standing)


def test_an_earlier_record_changes_nothing():
    index = Published(cap=10)
    put(index, ["ann"], [7], [["new"]])
    put(index, ["ann"], [5], [["old"]])
    index.drop(keys(["ann"]), np.array([6]))
    index.flag_holders(keys(["old"]))
    assert index.get(keys(["ann", "bob"]))["offset"].tolist() == [7, -1]
    assert not len(index.unfit())


def test_stale_lists_of_the_most_recently_active_users_come_first():
    index = Published(cap=10)
    versions, flags = [0, 4, 5, 5, 0], [0, 0, 0, Flag.STALE, Flag.QUEUED]
    put(index, range(5), range(5), version=versions, as_of=[1, 3, 9, 2, 9], flags=flags)
    assert [index.stale(5, most).tolist() for most in (1, 2, 9)] == [[1], [1, 3], [0, 1, 3]]


def test_past_the_cap_the_idlest_users_lists_must_go():
    index = Published(cap=10)
    put(index, range(10), range(10), as_of=range(10, 0, -1))
    assert not len(index.unfit())
    put(index, [10], [10], as_of=11)
    assert index.unfit().tolist() == [8, 9]
