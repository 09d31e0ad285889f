"""Text, vectors and the shown items' own features in files and frames."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.core.fit.lookalikes import lookalikes
from freshrank.errors import FreshrankError
from freshrank.inputs.doubts import doubts
from freshrank.inputs.files import read_attributes, read_log
from freshrank.inputs.files.batches import batches
from freshrank.inputs.send import send_log
from freshrank.kernels.columns import concat
from freshrank.messages import Candidate
from freshrank.schema.attribute_columns import tokens_of_each
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import tokens_of

TYPES = {"title": "text", "emb": "vector"}
DECLARED = Declared.of(TYPES)
VECTOR = (np.arange(-150, 150) / 8).tolist()
ROWS = [
    {"item": "a", "title": "1984 | A Novel", "emb": VECTOR, "year": 1949},
    {"item": "b", "title": "2001", "emb": None, "year": None},
]


def as_csv(cell):
    return f'item,Title,Emb,year\na,1984 | A Novel,"{cell}",1949\nb,2001,,\n'


FORMS = {
    "json in a cell": lambda save: save(as_csv(json.dumps(VECTOR))),
    "bars": lambda save: save(as_csv("|".join(map(str, VECTOR)))),
    "as numpy prints": lambda save: save(as_csv(np.array(VECTOR))),
    "json lines": lambda save: save("\n".join(map(json.dumps, ROWS)), "items.jsonl"),
    "polars lists": lambda save: pl.DataFrame(ROWS),
    "polars arrays": lambda save: pl.DataFrame(ROWS).cast({"emb": pl.Array(pl.Float32, 300)}),
    "pandas": lambda save: pd.DataFrame(ROWS).assign(emb=[np.float32(VECTOR), None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_tokens_of_the_messages(form, save, any_size):
    items = read_attributes(FORMS[form](save), "item", load_settings(attributes=TYPES))
    tokens = tokens_of_each("item", items, DECLARED)
    for row, (name, *_) in enumerate(map(dict.values, ROWS)):
        sent = {key: value for key, value in ROWS[row].items() if key != "item"}
        assert tokens.row(row).tolist() == tokens_of("item", sent, DECLARED)
        assert tokens_of("item", items[name], DECLARED) == tokens_of("item", sent, DECLARED)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1|2", "line 3: emb has 2 numbers, but the rows before it have 3"),
        ("1|nan|3", "line 3: emb .* declared as a vector, but it holds nan"),
        ("1||3", "line 3: emb .* no list of numbers"),
    ],
)
def test_a_bad_vector_is_refused_by_its_line(cell, message, save):
    with pytest.raises(FreshrankError, match=message):
        read_attributes(
            save(f"item,emb\na,1|2|3\nb,{cell}\n"), "item", load_settings(attributes=TYPES)
        )


@pytest.mark.parametrize("form", FORMS)
def test_an_undeclared_vector_gets_a_message_that_says_how_to_declare_it(form, save):
    try:
        items = read_attributes(FORMS[form](save), "item")
    except FreshrankError as error:
        said = str(error)
    else:
        said = " ".join(map(str, lookalikes("item", [*items.values()], UNDECLARED)))
    assert 'declare emb = "vector" under [attributes]' in said


EVENTS = [
    {"type": "impression", "user": "u", "items": [{"item": "a", "features": {"s": 0.5}}]},
    {"type": "impression", "user": "u", "items": [{"item": "b"}, {"item": "c", "features": {}}]},
    {"type": "click", "user": "u", "item": "a"},
    {"type": "impression", "user": "u", "items": [{"item": "d", "features": {"by": ["x", "y"]}}]},
]
EVENTS = [event | {"ts": 1_767_225_600_000 + n} for n, event in enumerate(EVENTS)]


def features_by_row(log):
    events = concat([own for own, _ in batches(log, 1, 0)])
    return [events.features.row(row).tolist() for row in range(len(events.rows))]


@pytest.mark.parametrize("as_frame", [False, True])
def test_an_event_logs_entries_have_their_features(as_frame, save, any_size):
    lines = save("\n".join(map(json.dumps, EVENTS)), "log.jsonl")
    log = read_log(pl.read_ndjson(lines) if as_frame else lines)
    first, last = (tokens_of("candidate", own) for own in ({"s": 0.5}, {"by": ["x", "y"]}))
    assert features_by_row(log) == [first, [], [], [], last]
    assert not list(doubts(log, {}, {}))


def test_features_that_are_no_plain_values_are_left_out_and_named(save):
    odd = EVENTS[0] | {"items": [{"item": "b", "features": {"s": {"t": 1}, "u": [[2]]}}]}
    log = read_log(save(json.dumps(odd), "log.jsonl"))
    assert features_by_row(log) == [tokens_of("candidate", {"s.t": 1})]
    assert "log.jsonl: The value 'u' is left out" in log.misfits[0]


def test_a_flat_logs_features_are_replayed_and_sent(save, any_size):
    rows = "u,a,1767225600,1,0.5\nu,b,1767225700,0,\n"
    log, shown = read_log(save(f"user,item,ts,click,features.s\n{rows}")), []
    assert features_by_row(log) == [tokens_of("candidate", {"s": 0.5}), [], []]
    client = SimpleNamespace(settings=load_settings(), flush=list)
    client.send = lambda topic, message: shown.append(message) if topic == "impressions" else None
    send_log(client, log, {}, {})
    assert [one.items or one.item for one in shown] == [[Candidate("a", {"s": 0.5})], "b"]
