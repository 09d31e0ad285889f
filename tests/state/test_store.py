import shutil
from contextlib import closing

import pytest

from freshrank.state import store as store_module
from freshrank.state.store import Store


def test_only_committed_changes_survive_reopening(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.uncommitted.update({b"kept": b"1", b"deleted": b"2"})
        store.commit(local={b"offset": b"7"})
        store.uncommitted[b"deleted"] = None
        store.commit()
        store.uncommitted.update({b"lost": b"3", b"kept": None})
    with closing(Store(tmp_path)) as store:
        assert store.get_many([b"kept", b"deleted", b"lost", b"offset"]) == [b"1", None, None, b"7"]


def test_reads_see_uncommitted_writes_and_deletions_first(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.uncommitted.update({b"a": b"1", b"b": b"2", b"c": b"3"})
        store.commit()
        store.uncommitted.update({b"a": b"new", b"b": None})
        assert store.get_many([b"a", b"c", b"b", b"d"]) == [b"new", b"3", None, None]
        assert store.get_many([]) == []


def test_a_scan_gives_the_committed_keys_of_one_prefix(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.uncommitted.update(dict.fromkeys([b"a", b"user:2", b"user:1", b"z"], b"x"))
        store.commit()
        store.uncommitted[b"user:3"] = b"x"
        assert [key for key, _ in store.committed_items(b"user:")] == [b"user:1", b"user:2"]


@pytest.mark.parametrize(("bound", "value"), [("MAX_HELD_COMMITS", 3), ("MAX_HELD_BYTES", 31)])
def test_a_crash_leaves_the_store_as_of_one_recent_commit(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(store_module, bound, value)
    monkeypatch.setattr(store_module, "MIN_HELD_CHANGES", 2)
    keys = [b"%d" % number for number in range(5)]
    with closing(Store(tmp_path / "live")) as store:
        for key in keys:
            store.uncommitted[key] = b"ten bytes."
            store.commit(local={b"offset": key})
        assert store.get_many(keys) == [b"ten bytes."] * 5
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with closing(Store(tmp_path / "crashed")) as store:
        assert store.get_many([*keys, b"offset"]) == [b"ten bytes."] * 3 + [None, None, b"2"]


@pytest.mark.parametrize("last", [{b"0": b"new"}, {b"0": None, b"1": b"new"}])
def test_a_small_commit_or_an_erasure_is_on_the_disk_at_once(tmp_path, monkeypatch, last):
    monkeypatch.setattr(store_module, "MIN_HELD_CHANGES", 2)
    with closing(Store(tmp_path / "live")) as store:
        for changes in ({b"0": b"old", b"2": b"old"}, last):
            store.uncommitted.update(changes)
            store.commit()
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with closing(Store(tmp_path / "crashed")) as store:
        assert store.get_many([*last, b"2"]) == [*last.values(), b"old"]
