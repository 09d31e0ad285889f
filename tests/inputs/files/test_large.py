"""Where a file is cut into chunks changes nothing. Other tests take `any_size` for that."""

import tempfile

import numpy as np
import polars as pl
import pytest

from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes, read_log, spill, text
from freshrank.inputs.files.timeline import timeline
from freshrank.kernels import quality as evaluation
from freshrank.replay import run as replay_module
from tests.driver import small_settings
from tests.simulated_log import as_event_log, simulated_log

FLAT = simulated_log(240).with_columns(pl.col("ts") // 1000 * 1000)  # with many ties
HEADER = "user,item,ts,click\n"


@pytest.mark.parametrize("rows", [FLAT, as_event_log(FLAT)], ids=["flat", "events"])
def test_a_shuffled_log_replays_the_same_from_disk(save, shrink, monkeypatch, rows):
    path = save(rows.sample(fraction=1, shuffle=True, seed=0).write_csv())
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 100)

    def run():
        log = read_log(path)
        result = replay_module.replay(small_settings(model="ftrl"), log, {}, {})
        return log.digest, list(timeline(log, 10_000)), result

    digest, (whole,), expected = run()
    shrink(rows=60)
    monkeypatch.setattr(evaluation, "_BLOCK_ROWS", 16)
    same_digest, stretches, result = run()
    assert same_digest == digest
    assert len(stretches) > 4
    assert max(map(len, stretches)) < 2 * 60
    assert pl.concat(stretches).equals(whole)
    np.testing.assert_equal(result.scores, expected.scores)
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert vars(result.click) == pytest.approx(vars(expected.click))


def test_the_whole_column_still_decides(save, shrink):
    shrink()
    log = read_log(save(HEADER + "7.0,a,1640995200,1\nann,a,1640995201,1\n"))
    assert log.rows["user"].to_list() == ["7.0", "ann"]
    log = read_log(save(HEADER + "u,a,0,1\nu,a,1640995200,1\n"))
    assert log.rows["ts"].to_list() == [0, 1640995200]
    path = save('{"item":7.0,"x":""}\n{"item":"b","x":1}\n{"item":"c","y":true}')
    assert read_attributes(path, "item") == {"7": {}, "b": {"x": 1}, "c": {"y": True}}


def test_an_error_counts_its_like_in_every_chunk(save, shrink):
    shrink(rows=2)
    with pytest.raises(FreshrankError, match=r"line 12: click is 'x' \(and 9 more like it\)"):
        read_log(save(HEADER + "u,a,0,1\n" * 10 + "u,a,0,x\nu,a,0,1\n" * 10))


def test_a_bad_byte_far_into_a_file_has_its_line(save):
    with pytest.raises(FreshrankError, match="line 10002: byte 0xeb"):
        read_log(save((HEADER + "u,a,0,1\n" * 10_000 + "zoë,a,0,1\n").encode("cp1252")))


def test_a_file_without_line_breaks_is_not_read_whole(save, shrink, monkeypatch):
    shrink()
    monkeypatch.setattr(text, "_LONGEST_LINE", 1000)
    with pytest.raises(FreshrankError, match="line 2: the line has over"):
        read_log(save(HEADER + "u,a,0,1," * 20_000))


def test_a_temporary_folder_that_cannot_be_written_is_named(save, shrink, monkeypatch, tmp_path):
    shrink()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    for attempt in (lambda: read_log(save(HEADER + "u,a,0,1\n")), lambda: spill.zeros(9, int)):
        with pytest.raises(FreshrankError, match=r"temporary files in .*gone.*TMPDIR"):
            attempt()
