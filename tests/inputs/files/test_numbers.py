import json

import numpy as np
import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import Number, read_log
from freshrank.inputs.files.batches import batches
from freshrank.schema.events import IMPRESSION

T = 1_767_225_600_000
FLAT = f"user,item,ts,click,Score\nann,c,{T + 9},1,-3\nann,a,{T},0,{{}}\nbob,b,{T + 5},1,2e-1\n"
SLATES = (
    f"type,user,ts,item,items,score\nimpression,ann,{T + 9},c,,-3\nclick,ann,{T + 10},c,,\n"
    f'impression,bob,{T},,a|b,"{{}}"\n'
)
SCORES = {"a": 0.5, "b": 0.2, "c": -3}
SOURCES = {
    "impressions": {"topic": "feed", "when": {"e": "view"}, "user": "u", "items": "cards[].id"},
    "clicks": {"topic": "feed", "when": {"e": "tap"}, "user": "u", "item": "card"},
}


def by_item(source, path="score", settings=None, **limits):
    log = read_log(source, settings, numbers=[Number("--baseline", (path,), **limits)])
    assert not log.unused and not any(log.contexts)
    assert log.digest == read_log(source, settings).digest
    found, numbers = {}, log.numbers("--baseline")
    for events, rows in batches(log, 1000, 0):
        shown = events.rows["kind"] == IMPRESSION
        assert not len(events.features.values)
        found |= dict(zip(events.item_names[shown], numbers[rows[shown]], strict=True))
    return found


def dump(*scores):
    cards = [{"id": name, "p": p} for name, p in zip("cab", scores, strict=True)]
    views = [
        {"e": "view", "u": "ann", "ts": T + 9, "cards": cards[:1]},
        {"e": "view", "cards": [{"id": "lost", "p": "with its record"}]},
        {"e": "view", "u": "bob", "ts": T, "cards": cards[1:]},
    ]
    taps = [{"e": "tap", "u": "ann", "ts": T + 10, "card": "c"}] * 200
    return "\n".join(map(json.dumps, [*views, *taps]))


@pytest.mark.parametrize(
    "text",
    [
        FLAT.format(0.5),
        FLAT.replace(",", ";").format("0,5"),
        SLATES.format("0.5|0.2"),
        SLATES.format("[0.5, 0.2]"),
        SLATES.format("[0.5 0.2]"),
        SLATES.replace(",", ";").format("0,5|0,2"),
    ],
)
def test_a_number_stays_with_its_item_through_sorting(save, any_size, text):
    assert by_item(save(text)) == SCORES


def test_a_frame_has_a_list_beside_its_list():
    columns = {"type": "impression", "user": "ann", "ts": [T + 1, T], "items": [["c"], ["a", "b"]]}
    assert by_item(pl.DataFrame(columns | {"score": [[-3.0], [0.5, 0.2]]})) == SCORES


def test_a_dump_has_a_field_in_each_entry_and_a_bad_one_is_never_skipped(save):
    settings = load_settings(sources=SOURCES)
    assert by_item(save(dump(-3, 0.5, 0.2)), "cards[].p", settings) == SCORES
    with pytest.raises(FreshrankError, match=r"line 3: cards\[\].p is 'high'.* \(--baseline\)"):
        by_item(save(dump(-3, "high", 0.2)), "cards[].p", settings)
    with pytest.raises(FreshrankError, match="is empty for every shown item"):
        by_item(save(dump(-3, 0.5, 0.2)), "cards[].typo", settings, may_be_empty=True)


@pytest.mark.parametrize("text", [FLAT.format(""), FLAT.format("NA"), SLATES.format("|0.2")])
def test_an_empty_cell_is_nan_if_that_is_allowed(save, text):
    found = by_item(save(text), may_be_empty=True)
    assert np.isnan(found["a"]) and found["b"] == 0.2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (FLAT, {"path": "p"}, "no 'p' column; for --baseline, add it or name one of these: 'user'"),
        (FLAT, {"path": "p ~ ("}, "is not a regular expression"),
        (FLAT.format(""), {}, "line 3: Score is empty; give each shown item a number"),
        (FLAT.format("x"), {"may_be_empty": True}, "line 3: Score is 'x'"),
        (FLAT.format("inf"), {}, "line 3: Score is 'inf'"),
        (FLAT.format(1), {"above": 0, "at_most": 1}, "line 2: .* above 0 and at most 1"),
        (SLATES.format("0.5"), {}, "line 4: score is '0.5'; give a list with a number for each"),
        (SLATES.format("1|2|3"), {}, "line 4: .* a number for each item"),
    ],
)
def test_a_bad_number_is_refused_with_its_line(save, text, options, message):
    with pytest.raises(FreshrankError, match=message):
        by_item(save(text), **options)


def shown(**fields):
    row = {"type": "impression", "user": "ann", "ts": T} | fields
    return json.dumps(row) + "\n"


@pytest.mark.parametrize(
    ("text", "path", "context"),
    [
        (f"user,item,ts,click,S,context.tab\nann,a,{T},1,0.5,x\n", "s", ["S"]),
        (f"user,item,ts,click,Context.S,context.tab\nann,a,{T},1,0.5,x\n", "context.s", []),
        (f"user,item,ts,click,features.s,features.tab\nann,a,{T},1,0.5,x\n", "features.S", []),
        (shown(item="a", context={"s": 0.5, "tab": "x"}), "context.s", []),
        (shown(items=["a"], features={"s": [0.5], "tab": ["x"]}), "features.s", []),
        (
            shown(items=[{"item": "a", "features": {"s": 0.5, "tab": "x"}}]),
            "items[].features.s",
            [],
        ),
    ],
)
def test_a_withheld_number_leaves_the_context_and_the_features(save, text, path, context):
    def learned(**options):
        log = read_log(save(text), None, context, [Number("--baseline", (path,), **options)])
        assert log.numbers("--baseline").tolist() == [0.5]
        (events,) = log.events(0)
        features = events["features"][0] if "features" in events.columns else "{}"
        return {*log.contexts[0], *json.loads(features)}

    assert learned() == {"s", "tab"}
    assert learned(is_withheld=True) == {"tab"}
