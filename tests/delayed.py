"""A log through the embedded shell, with a delay of its own for each click."""

import numpy as np
import polars as pl

from freshrank.schema.events import CLICK, IMPRESSION, Events
from tests.simulated_log import START_MS


def sources(log, delay_ms=2000):
    """`delay_ms` is a number or one for each row."""
    shown = Events.of(IMPRESSION, log["user"], log["item"], log["ts"].to_numpy())
    shown.rows["id"] = 1 + np.arange(log.height) + log["ts"][0]
    clicked = log.with_columns(pl.col("ts") + pl.lit(delay_ms), id=shown.rows["id"]).filter(click=1)
    clicks = Events.of(CLICK, clicked["user"], clicked["item"], clicked["ts"].to_numpy())
    clicks.rows["impression"] = clicked["id"]
    return shown, clicks


def learn(engine, log, delay_ms=2000):
    events = sources(log, delay_ms)
    clock = max(source.rows["ts"].max(initial=0) for source in events)
    p_click = engine.merge_and_apply(events, int(clock)).scores.p_click
    engine.drain()
    return p_click


def live_feed(minutes, per_s, rate=0.1, users=1000, items=200, seed=0):
    """A simulated flat log at an even pace. Items differ in appeal, and users in keenness."""
    rng, rows = np.random.default_rng(seed), int(60 * minutes * per_s)
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    chance = np.exp(0.7 * rng.standard_normal(items)[item] + 0.4 * rng.standard_normal(users)[user])
    return pl.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in item],
            "ts": START_MS + np.arange(rows) * 1000 // per_s,
            "click": (rng.random(rows) < rate * chance / chance.mean()).astype(int),
            "dislike": (rng.random(rows) < 0.03).astype(int),
        }
    )
