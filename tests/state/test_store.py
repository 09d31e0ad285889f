from contextlib import closing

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
