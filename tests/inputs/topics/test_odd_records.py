"""Whatever a record holds, the translator goes on, and treats its neighbours as it would alone."""

import json
import os
import random

import pytest

from freshrank.config import load_settings
from freshrank.inputs.topics.translation import Translator
from freshrank.schema.decoding import checked, decode_event, decode_item
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.streams.kafka.names import Topics
from tests.foreign import NOW_MS, record

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "1")))
T = NOW_MS - 5000
KINDS = {"impressions": IMPRESSION, "clicks": CLICK, "dislikes": DISLIKE}
KINDS |= {"actions": ACTION, "users": PROFILE}
DECLARED = {
    "feedback": {"like": {}, "watch_ms": {"value": True}},
    "attributes": {"emb": "vector", "title": "text"},
}
DEEP = "<deep>"  # stands for a list of lists, about as deep as Python can go
ODD = [
    *(None, True, False, 0, 1, -1, 7.0, 0.5, -0.0, 1e15, 1e308, 2**31, 2**63, -(2**70), 10**400),
    *(T // 1000, T / 1000, T * 1000, str(T), "2026-01-01T00:00:00Z", "0001-01-01T00:00+23:59"),
    *("", " ", "\\N", "NA", "nan", "inf", "1e3", "1.0", " 7 ", "−3", "yes", "1.6E+12", "é" * 600),
    *("a|b", "a,b", "|", "[", "[1 2]", "['\\ud800']", "[{1}, 1j]", '{"id":1}', "\0", "\0no id"),
    *([], {}, [None], [[]], [1, "a", 0.5], [{"id": 1}, 2], [{"item": {}}], ["a"] * 1001, DEEP),
    *([{"name": "emb", "value": "x"}], [{"name": [], "value": 1}], {"a": {"b": [{}]}}, [0.5] * 300),
    *("view", "tap", "hide", "like", "watch_ms", "click", "impression", "d", 999_999, 1_000_000),
]
NAMES = ["\0error", "\0tombstone", "\0received", "@key", "@topic", "who.id", "ctx.tab", "", "USER"]
NAMES += ["context", "position", "id", "impression", "undo", "items", "after", "payload", "emb"]

SHOWN = {"did": "view", "who": {"id": 1}, "ts": T, "ctx": {"tab": "a", "emb": [1, 2]}}
SHOWN |= {"position": 1, "cards": [{"id": "a", "p": 0.5}, {"id": 2, "p": 1}]}
ACTED = {"who": {"id": "ann"}, "item": "a", "ts": T, "ms": 12, "gone": False, "state": "live"}
PLAIN = {"user": "ann", "item": 1, "ts": T, "context": {"tab": "a|b", "emb": "1 2"}}
CASES = {
    "sources": (
        {
            "user": ["who.id", "@key"],
            "impressions": {
                "when": [{"did": "view"}, {"did": "tap", "cards": '!= ""'}],
                "items": "cards[].id",
                "context": "ctx",
                "features": {"p": "cards[].p", "all": "ctx"},
            },
            "clicks": {"when": {"did": "tap", "ms": ">= 10"}, "item": "item"},
            "dislikes": {"when": {"did": "hide"}, "undo": "gone", "items": "item"},
            "actions": {"when": {"did": ["like", "watch_ms"]}, "type": "did", "value": "ms"},
            "items": {"when": {"did": "list", "state": "live"}, "attributes": "@value"},
            "users": {"when": {"did": 1}, "attributes": {"tags": "state ~ \\w+"}},
        },
        {},
        [SHOWN, SHOWN | ACTED | {"did": "tap"}]
        + [ACTED | {"did": did} for did in ("tap", "hide", "like", "watch_ms", "list", 1)],
    ),
    "debezium": (
        {"preset": "debezium"},
        {},
        [
            {"id": 1, "kind": "a"},
            {"op": "c", "after": {"id": 2, "title": "a b"}},
            {"payload": {"op": "d", "before": {"id": 3}}},
        ],
    ),
    "flat": (
        {},
        {"columns": {"click": "stars>=4"}},
        [PLAIN | {"stars": 5, "dislike": 0, "like": 1, "watch_ms": 3, "features": {"p": 1}}],
    ),
    "typed": (
        {},
        {"columns": {"type": "did"}},
        [
            PLAIN | {"did": "click", "items": "1|2"},
            PLAIN | {"did": "watch_ms", "value": 2},
            PLAIN
            | {"did": "impression", "item": None, "items": [{"item": 1, "features": {"p": 1}}]},
        ],
    ),
}


def spoiled(value, rng):
    """With one value, at any depth, changed or added."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice(ODD)
    value = value.copy()
    if isinstance(value, dict) and rng.random() < 0.3:
        value[rng.choice(NAMES)] = rng.choice(ODD)
    else:
        at = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[at] = spoiled(value[at], rng)
    return value


def odd_record(sound, offset, rng):
    value = rng.choice(sound)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        value = spoiled(value, rng)
    depth = rng.randrange(900, 1000)
    text = json.dumps([value, sound[0]] if rng.random() < 0.1 else value)
    raw = text.replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()
    key = rng.choice([None, None, b"ann", b'{"id":5}', b'{"a":1,"b":2}', b"\xff", bytes(8)])
    made = record(None if rng.random() < 0.03 else raw, key=key)
    made.offset = offset
    return made


def essence(outcome):
    return [one.encoded for one in outcome.messages], bool(outcome.error), outcome.disliked


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", CASES)
def test_a_batch_gives_what_its_records_give_one_by_one(case, seed):
    sources, log, sound = CASES[case]
    settings = load_settings(sources={"topic": "events", **sources}, log=log, **DECLARED)
    translator, rng = Translator(settings, Topics.under("")), random.Random(seed)
    translator.translate([record(sound[0])], NOW_MS)  # which settles the vectors' length
    records = [odd_record(sound, offset, rng) for offset in range(1000)]
    outcomes = translator.translate(records, NOW_MS)
    for one, outcome in zip(records[:80], outcomes, strict=False):
        (alone,) = translator.translate([one], NOW_MS)
        assert essence(alone) == essence(outcome), (one.value[:500], alone.error, outcome.error)
    assert 200 < sum(bool(one.messages) for one in outcomes) < 990
    for section, _, raw in (one for outcome in outcomes for one in outcome.messages):
        if section == "items":
            decode_item(None, raw, settings.declared)
        else:
            checked(
                decode_event(KINDS[section], None, raw), NOW_MS, settings.heads, settings.declared
            )


def test_what_a_deployment_reports_quotes_no_value():
    section = {"when": [{"did": "view"}, {"email": "bot@example.com"}], "context": "ctx"}
    settings = load_settings(sources={"topic": "events", "impressions": section}, **DECLARED)
    translator = Translator(settings, Topics.under(""))
    view = {"did": "view", "user": "secret", "item": 1, "email": "secret@example.com"}
    contexts = {"emb": "secret"}, {"emb": [1, "secret"]}, {"a": [["secret"]]}, "secret"
    translator.translate([record(view | {"ctx": one}) for one in contexts], NOW_MS)
    assert len(translator.misfits()) == 4
    assert "secret" not in str(translator.misfits())
    assert "It has 'secret@example.com'" in str(translator.misfits(with_values=True))
