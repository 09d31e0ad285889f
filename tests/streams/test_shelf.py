from freshrank.core.progress import Cursor
from freshrank.streams.control import CheckpointName
from freshrank.streams.shelf import worth_keeping


def test_a_few_checkpoints_reach_back_minutes_hours_and_days():
    kept, now = [], 0
    for now in range(0, 3 * 86_400_000, 30_000):
        kept = worth_keeping([*kept, CheckpointName(str(now), "", 0, now, 0, False, [Cursor()])])
        assert len(kept) <= 9
    minutes_ago = [(now - name.written_ms) // 60_000 for name in kept]
    assert minutes_ago == [2879, 1439, 119, 59, 19, 9, 1, 0, 0]
    assert [bool(name.cursors) for name in kept] == [False] * 6 + [True] * 3
