"""A small simulated flat log in which items differ in appeal and users in keenness."""

import numpy as np
import polars as pl

START_MS = 1_700_000_000_000


def simulated_log(rows, seed=0, users=80, items=60):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    logit = 1.5 * rng.standard_normal(items)[item] + rng.standard_normal(users)[user] - 0.5
    return pl.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in item],
            "ts": START_MS + rng.integers(0, 400, size=rows).cumsum(),
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
            "dislike": (rng.random(rows) < 0.2 / (1 + np.exp(logit))).astype(int),
            "context.tab": rng.choice(["home", "search"], size=rows),
        }
    )


def totals(log):
    return log.height, log["click"].sum(), log["dislike"].sum()


def as_event_log(log, delay_ms=10_000):
    """The impressions in the log's order, then feedback that names them."""
    shown = log.with_columns(type=pl.lit("impression"), id=pl.int_range(log.height))
    feedback = [
        shown.filter(pl.col(label) > 0).select(
            "user", "item", pl.col("ts") + delay_ms, type=pl.lit(label), impression="id"
        )
        for label in ("click", "dislike")
    ]
    return pl.concat([shown.drop("click", "dislike"), *feedback], how="diagonal")
