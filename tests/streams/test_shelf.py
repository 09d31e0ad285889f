import pytest

from freshrank.config import load_settings
from freshrank.core.progress import Cursor
from freshrank.errors import FreshrankError
from freshrank.streams.shelf import Shelf, worth_keeping
from freshrank.streams.trainer_report import CheckpointName


def test_a_few_checkpoints_reach_back_minutes_hours_and_days():
    kept, now = [], 0
    for now in range(0, 3 * 86_400_000, 30_000):
        kept = worth_keeping([*kept, CheckpointName(str(now), "", 0, now, 0, False, [Cursor()])])
        assert len(kept) <= 9
    minutes_ago = [(now - name.written_ms) // 60_000 for name in kept]
    assert minutes_ago == [2879, 1439, 119, 59, 19, 9, 1, 0, 0]
    assert [bool(name.cursors) for name in kept] == [False] * 6 + [True] * 3


def test_a_checkpoint_url_is_kept_whole(tmp_path):
    shelf = Shelf(load_settings(checkpoints="simplecache::memory://bucket/a/"), tmp_path, "id")
    assert shelf.new_url(7, 1).startswith("simplecache::memory://bucket/a/id/0000000007-")


@pytest.mark.parametrize(
    "url", ["ftp://u:secret@h/x", "simplecache::ftp://u:secret@h", "az://c?secret"]
)
def test_a_checkpoint_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(FreshrankError, match="must not hold a password") as refusal:
        load_settings(checkpoints=url)
    assert "secret" not in str(refusal.value)
