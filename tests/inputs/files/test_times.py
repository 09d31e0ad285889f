import time

import pytest

from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log

NEW_YEAR = 1_640_995_200_000  # 2022-01-01T00:00:00Z


@pytest.fixture
def times(save):
    def times(*cells):
        rows = "".join(f"u;a;{cell};1\n" for cell in cells)
        return read_log(save("user;item;ts;click\n" + rows)).rows["ts"].to_list()

    return times


@pytest.mark.parametrize(
    ("cell", "after_ms"),
    [
        ("1640995200123", 123),
        ("1640995200123.0", 123),
        ("1.640995200123e12", 123),
        ("1640995201", 1000),
        ("1640995200.123", 123),
        ("1640995200,123", 123),
        ("1640995200123999", 123),
        ("1640995200123999999", 123),
        ("2022-01-01", 0),
        ("2022/1/1 0:01", 60_000),
        ("2022-01-01 00:00:01", 1000),
        ("2022-01-01T00:00:00.123456789Z", 123),
        ("2022-01-01 00:00:00.5 UTC", 500),
        ("2022-01-01T05:30:00+05:30", 0),
        ("2021-12-31 16:00:00-08", 0),
        ("2021-12-31 16:00:00 -0800", 0),
    ],
)
def test_every_unambiguous_form_becomes_milliseconds(times, cell, after_ms):
    assert times(cell) == [NEW_YEAR + after_ms]


def test_units_and_iso_times_can_share_a_column(times):
    assert times(NEW_YEAR, NEW_YEAR // 1000, "2022-01-01T00:00Z") == [NEW_YEAR] * 3


@pytest.mark.parametrize("days", [1, 20, 400])
def test_a_made_up_log_may_count_from_zero(times, days):
    hourly = list(range(0, days * 86_400_000, 3_600_000))
    assert times(*hourly) == hourly


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([0, -5], "line 3: ts is '-5'; that is before 1970"),
        (["1969-12-31"], "before 1970"),
        (["9999-01-01"], "in the future"),
        ([NEW_YEAR * 10], "in the future"),
        ([NEW_YEAR // 1000] * 20 + [0], "line 22: ts is '0'; other rows hold a modern date"),
        ([NEW_YEAR, 17], "line 3: ts is '17'; other rows hold a modern date"),
        (["01/02/2022"], "ts is '01/02/2022'; write epoch milliseconds, or ISO 8601"),
        (["2022-02-30"], "ISO 8601"),
        (["2022-01-01 10:00 PST"], "ISO 8601"),
        (["20220101"], "looks like a date in digits"),
        (["202201011230"], "looks like a date in digits"),
        (["44562.5"], "ISO 8601"),
        (["1.64100E+12"], "a spreadsheet has rounded this time"),
        (["nan"], "ISO 8601"),
        (["9" * 30], "ISO 8601"),
    ],
)
def test_a_wrong_or_ambiguous_time_is_refused(times, cells, message):
    with pytest.raises(FreshrankError, match=message):
        times(*cells)


def test_a_time_may_be_less_than_a_day_ahead(times):
    now = int(time.time()) * 1000
    assert times(now + 23 * 3_600_000) == [now + 23 * 3_600_000]
    with pytest.raises(FreshrankError, match="a day or more in the future"):
        times(now + 25 * 3_600_000)
