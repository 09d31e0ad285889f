"""A small simulated flat log in which items differ in appeal and users in keenness."""

import numpy as np
import polars as pl

from freshrank.messages import Impression

KINDS = {"like": {}, "watch_ms": {"value": True}}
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


def simulated_slates(slates, size=5, seed=0, users=40, items=30, gap_ms=2000):
    """Slates in a random order, whose top gets more clicks. `truth` is each row's appeal."""
    rng = np.random.default_rng(seed)
    item = np.concatenate([rng.choice(items, size, replace=False) for _ in range(slates)])
    user, position = rng.integers(users, size=slates).repeat(size), np.tile(range(size), slates)
    truth = rng.standard_normal(items)[item]
    chance = 1 / (1 + np.exp(0.8 * position - 1 - truth))
    return pl.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in item],
            "ts": START_MS + gap_ms * np.arange(slates).repeat(size),
            "position": position,
            "click": (rng.random(len(item)) < chance).astype(int),
            "truth": truth,
            "chance": chance,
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


def with_actions(log, seed=0):
    """Adds `like`, which only some items get, and `watch_ms`, which is longer for those."""
    rng = np.random.default_rng(seed)
    is_good = log["item"].str.slice(1).cast(int).to_numpy() % 3 == 0
    like = rng.random(log.height) < np.where(is_good, 0.5, 0.05)
    watch = rng.exponential(np.where(is_good, 20_000, 4000)) * (rng.random(log.height) < 0.8)
    return log.with_columns(like=like.astype(int), watch_ms=watch.astype(int))


def report(target, log, delay_ms=10_000):
    """Send a flat log to a `Client` or a `Learner` call by call: all impressions, then the rest."""
    rows = [(f"{row['user']}-{row['ts']}", row) for row in log.iter_rows(named=True)]
    for name, row in rows:
        context = {"tab": row["context.tab"]}
        target.send(
            "impressions",
            Impression(row["user"], item=row["item"], ts=row["ts"], id=name, context=context),
        )
    for name, row in rows:
        pair, named = (row["user"], row["item"]), {"impression": name, "ts": row["ts"] + delay_ms}
        for kind, send in (("click", target.click), ("dislike", target.dislike)):
            if row[kind]:
                send(*pair, **named)
        if row.get("like"):
            target.action(*pair, "like", **named)
        if row.get("watch_ms"):
            target.action(*pair, "watch_ms", value=row["watch_ms"], **named)
