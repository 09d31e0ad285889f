from pathlib import Path

import pytest

from freshrank.config import Duration, load_settings
from freshrank.config.models import WideOptions
from freshrank.errors import FreshrankError


def write_toml(text):
    Path("freshrank.toml").write_text(text, encoding="utf-8")


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    write_toml('prefix = "file"\nwindow = "1s"\ntop_k = 1')
    monkeypatch.setenv("FRESHRANK_PREFIX", "variable")
    monkeypatch.setenv("FRESHRANK_WINDOW", "2s")
    settings = load_settings(prefix="flag", window=None)
    assert (settings.prefix, settings.window, settings.top_k) == ("flag", 2000, 1)


def test_a_models_options_are_merged_from_the_file_and_the_variables(monkeypatch):
    write_toml("[wide]\nalpha = 0.25\nl1 = 1\n[deep]\nlayers = [8, 4]")
    monkeypatch.setenv("FRESHRANK_WIDE__L1", "0")
    settings = load_settings()
    assert (settings.wide, settings.deep.layers) == (WideOptions(alpha=0.25, l1=0), (8, 4))


@pytest.mark.parametrize(
    ("text", "ms", "shown"),
    [
        ("250ms", 250, "250ms"),
        ("1.5s", 1500, "1500ms"),
        ("60s", 60_000, "1m"),
        (" 2 h", 7_200_000, "2h"),
        ("2d", 172_800_000, "2d"),
        ("0", 0, "0s"),
    ],
)
def test_durations_are_read_and_shown_with_a_unit(text, ms, shown):
    assert (Duration.parse(text), str(Duration.parse(text))) == (ms, shown)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"window": "60"}, "window: '60' is not a duration; write it like 250ms"),
        ({"window": "-1s"}, "window: '-1s' is not a duration"),
        ({"horizon": "9999d"}, "horizon: '9999d' is longer than ten years"),
        ({"window": "0"}, "bad setting: window must be at least 1ms"),
        ({"window": "2h"}, r"horizon \(1h\) is shorter than window \(2h\); raise horizon"),
        ({"top_k": 9, "candidates": 8}, r"candidates \(8\) is below top_k \(9\)"),
        ({"model": "svm"}, "model: .*'ftrl'"),
        ({"prefix": "a b"}, "prefix: "),
        ({"wide": {"alpha": 0}}, "wide: alpha must be above 0"),
        ({"wide": {"l1": float("nan")}}, "wide: l1 must be 0 or more"),
        ({"deep": {"layers": [8, 0]}}, "deep: layers must be above 0"),
        ({"seed": -1, "threads": 0}, "threads: .*; seed: "),
    ],
)
def test_a_bad_setting_is_named_with_what_is_wrong(flags, message):
    with pytest.raises(FreshrankError, match=message):
        load_settings(**flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("window = 10s", "freshrank.toml is not valid TOML"),
        ("window = 10", "window: 10 is not a duration"),
        ('windw = "10s"', "windw: "),
        ("[wide]\nalfa = 1", "wide.alfa: "),
    ],
)
def test_a_slip_in_the_file_is_an_error_not_a_silent_default(text, message):
    write_toml(text)
    with pytest.raises(FreshrankError, match=message):
        load_settings()


def test_a_variable_that_cannot_be_parsed_is_an_error(monkeypatch):
    monkeypatch.setenv("FRESHRANK_WIDE", "{alpha")
    with pytest.raises(FreshrankError, match=r"bad FRESHRANK_\* variable.*wide"):
        load_settings()
