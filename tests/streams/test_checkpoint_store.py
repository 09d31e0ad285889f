import fsspec
import msgspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from freshrank.config import load_settings
from freshrank.core.fingerprint import fingerprint_of
from freshrank.core.training import checkpoint
from freshrank.core.training.progress import Cursor
from freshrank.errors import FreshrankError
from freshrank.streams.topics.trainer_report import CheckpointName
from freshrank.streams.trainer.checkpoint_store import CheckpointStore, worth_keeping

DFN = fingerprint_of(load_settings())


def test_a_few_checkpoints_reach_back_minutes_hours_and_days():
    kept, now = [], 0
    for now in range(0, 3 * 86_400_000, 30_000):
        kept = worth_keeping(
            [*kept, CheckpointName(str(now), "", 0, now, 0, False, [Cursor()], [0], DFN)]
        )
        assert len(kept) <= 9
    minutes_ago = [(now - name.written_ms) // 60_000 for name in kept]
    assert minutes_ago == [2879, 1439, 119, 59, 19, 9, 1, 0, 0]
    assert [bool(name.cursors) for name in kept] == [False] * 6 + [True] * 3


def test_the_last_good_checkpoint_stays_however_long_the_gate_holds():
    kept, last_good_ms = [], 750_000
    for now in range(0, 3 * 86_400_000, 30_000):
        name = CheckpointName(str(now), "", 0, now, 0, now > last_good_ms, [Cursor()], [0], DFN)
        kept = worth_keeping([*kept, name])
    assert [name.written_ms for name in kept if not name.held] == [0, 600_000, last_good_ms]
    assert len(kept) == 6


def test_the_last_checkpoints_of_the_two_latest_other_rankers_stay_for_a_week():
    kept, found = [], {}
    for day, rows in {0: 1, 1: 2, 30: 3, 31: 4, **dict.fromkeys(range(32, 40), 4)}.items():
        own = DFN | {"wide.rows": rows}
        name = CheckpointName(str(day), "", 0, day * 86_400_000, 0, False, [Cursor()], [0], own)
        kept = worth_keeping([*kept, name])
        found[day] = [int(name.url) for name in kept[:-3]]
    assert [found[day] for day in (36, 37, 38)] == [[1, 30], [30], []]


def test_writing_to_an_object_store_never_asks_for_a_bucket(monkeypatch):
    class Bucket(MemoryFileSystem):
        """Stands in for s3fs, under a login that may not create buckets."""

        def makedirs(self, *_, **__):
            raise PermissionError("CreateBucket")

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (Bucket(), url.removeprefix("s3:/")))
    url = "s3://bucket/freshrank/id/checkpoint"
    assert checkpoint.verified(url, checkpoint.write(b"weights", url)) == b"weights"


def test_a_checkpoint_url_is_kept_whole(tmp_path):
    store = CheckpointStore(
        load_settings(checkpoints="simplecache::memory://bucket/a/"), tmp_path, "id"
    )
    assert store.new_url(7, 1).startswith("simplecache::memory://bucket/a/id/0000000007-")


@pytest.mark.parametrize(
    "url", ["ftp://u:secret@h/x", "simplecache::ftp://u:secret@h", "az://c?secret"]
)
def test_a_checkpoint_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(FreshrankError, match="must not hold a password") as refusal:
        load_settings(checkpoints=url)
    assert "secret" not in str(refusal.value)


def test_the_last_checkpoint_with_a_removed_arms_ranker_stays_for_a_week():
    kept, found = [], []
    for day in range(10):
        rankers = ["control", "removed"] if day < 2 else ["control"]
        name = CheckpointName(str(day), "", 0, day * 86_400_000, 0, False, [Cursor()], [0], DFN)
        kept = worth_keeping([*kept, msgspec.structs.replace(name, rankers=rankers)])
        found.append("1" in {name.url for name in kept})
    assert found == [False] + [True] * 7 + [False] * 2
