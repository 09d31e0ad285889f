"""Seeded, mangled records, through the decoders and on into the models."""

import json
import random
from collections import Counter, namedtuple

import numpy as np

from freshrank.schema.decoding import BadRecordError, decode_item
from freshrank.schema.event_batches import decode_events
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, PROFILE

Raw = namedtuple("Raw", "key value offset timestamp")
NOW_MS = 1_800_000_000_000
_BATCH = 2000
_ODD = [
    *(None, True, 0, -1, 2**31, 2**63, 10**40, -(10**400), 1e308, -1e-320, 0.5),
    *("", " ", "\x00", "\ud800", "𝕏" * 512, "x" * 513, "٣", "2026-13-01", "9999-12-31T23:59Z"),
    *([], {}, [[]], [None], list(range(256)), list(range(1001)), {"a": {"b": 1}}),
    {str(n): n * 1e30 for n in range(256)},
]


def _record(rng, ts):
    user, item = f"u{rng.randrange(20)}", f"i{rng.randrange(50)}"
    values = {"tag": rng.choice(_ODD), "size": rng.expovariate(1e-9)}
    message = {"user": user, "item": item, "ts": ts, "context": values, "attributes": values}
    for field in ("user", "item", "items", "ts", "id", "impression", "position", "removed"):
        if rng.random() < 0.04:
            message[field] = rng.choice(_ODD)
    raw = bytearray(json.dumps(message).encode())
    while rng.random() < 0.2:
        at = rng.randrange(len(raw))
        raw[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(2), b"[" * 5000, b"e999", b"-"])
    return bytes(raw)


def fuzz(engine, records, seed):
    """Count what was accepted and refused; anything else that goes wrong is raised."""
    rng, outcomes = random.Random(seed), Counter()
    for start in range(0, records, _BATCH):
        topics = {kind: [] for kind in (IMPRESSION, CLICK, DISLIKE, PROFILE)}
        for offset in range(start, start + _BATCH):
            now = NOW_MS + 100 * offset
            kind, raw = rng.choice([*topics, IMPRESSION, None]), _record(rng, now)
            if kind is not None:
                topics[kind].append(Raw(b"key", raw, offset, now))
                continue
            try:
                engine.update_items([decode_item(b"key", raw)])
                outcomes["accepted"] += 1
            except BadRecordError:
                outcomes["refused"] += 1
        decoded = [decode_events(kind, own, now) for kind, own in topics.items()]
        for one in decoded:
            outcomes.update(accepted=len(one.accepted), refused=len(one.refused))
        scores = engine.merge_and_apply([one.events for one in decoded], now).scores
        listed = [one.score for ranking in engine.rank(["u0", "u1"]) for one in ranking.items]
        assert np.isfinite([*np.column_stack(scores).ravel(), *listed]).all()
    engine.drain()
    assert all_finite(engine.trainer)
    assert engine.trainer.bundle.dropped_updates() == 0
    return outcomes


def all_finite(trainer):
    weights = trainer.bundle.weights().values()
    written = [table.read(np.flatnonzero(table.dirty)) for table in weights]
    fields = (rows[name] for rows in written for name in rows.dtype.names or [...])
    return all(np.isfinite(field).all() for field in fields)
