"""A log through the embedded shell, with a delay of its own for each click."""

import numpy as np
import polars as pl

from freshrank.events import CLICK, IMPRESSION, Events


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
