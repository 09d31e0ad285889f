"""Simulated logs with propensities, in a world where any list's true click rate is known.

Users differ in keenness, taste and how often they come. Items differ in appeal, and lower
positions are looked at less.
"""

import numpy as np
import polars as pl

from freshrank import Learner
from freshrank.config import load_settings
from freshrank.replay.evaluation.run import Question, evaluate, read_for
from freshrank.schema.keys import keys_of
from tests.simulated_log import START_MS

SIZE = 6
ATTENTION = 1 / (1 + np.arange(SIZE)) ** 0.6
SETTINGS = {"model": "ftrl", "window": "2s", "feedback_delay": "1s", "lists": {"clicked_for": "0s"}}
SERVING = SETTINGS | {"top_k": SIZE, "explore_share": 0.5, "learned_retrieval": False}


class World:
    def __init__(self, seed, slates, users=400, items=16):
        self.random = random = np.random.default_rng(seed)
        taste = random.normal(0, 0.8, (users, 4))[:, np.arange(items) % 4]
        appeal = np.linspace(-1.5, 1.5, items)
        self.chance = 1 / (1 + np.exp(0.7 - appeal - taste - random.normal(0, 1, (users, 1))))
        activity = random.lognormal(0, 0.8, users)
        self.user = random.choice(users, slates, p=activity / activity.sum())
        # The logger's own idea of each item: partly right, and it differs by user.
        self.scores = (0.5 * appeal + random.normal(0, 1, (users, items)))[self.user]
        self.names = np.array([f"i{item}" for item in range(items)])

    def log(self, shown, propensity):
        """Both are [slates, positions]."""
        slate, position = np.indices(shown.shape).reshape(2, -1)
        user, item = self.user[slate], shown.ravel()
        chance = self.chance[user, item] * ATTENTION[position]
        return pl.DataFrame(
            {
                "user": user,
                "item": self.names[item],
                "ts": START_MS + 1000 * slate,
                "click": (self.random.random(len(item)) < chance).astype(int),
                "position": position,
                "propensity": pl.Series(propensity.ravel()).fill_nan(None),
                "old_score": self.scores[slate, item],
            }
        )

    def truth(self, log, design, judged, items):
        """The expected click rate, had those item keys stood at the top rows' places."""
        rows = np.flatnonzero(judged & (design.slates.place < design.top))
        keys, users = keys_of(self.names.tolist()), log["user"].to_numpy()[design.slates.row[rows]]
        numbers = (items[rows, None] == keys).argmax(1)
        return (self.chance[users, numbers] * ATTENTION[design.slates.place[rows]]).mean()


def shuffled(world):
    """The catalogue is shuffled, and its first items are shown."""
    shown = world.random.random(world.scores.shape).argsort()[:, :SIZE]
    return world.log(shown, np.full(shown.shape, 1 / len(world.names)))


def reordered(world, share=0.5):
    """The logger's best items in its own order, but for a share of slates that are shuffled."""
    best = (-world.scores).argsort()[:, :SIZE]
    order = world.random.random(best.shape).argsort()
    order[world.random.random(len(best)) >= share] = np.arange(SIZE)
    propensity = share / SIZE + (1 - share) * (order == np.arange(SIZE))
    return world.log(np.take_along_axis(best, order, 1), propensity)


def drawn(world):
    """One item at a time, by a softmax of the logger's scores."""
    odds = np.exp(0.5 * world.scores)
    shown = (np.log(odds) + world.random.gumbel(size=odds.shape)).argmax(1)[:, None]
    return world.log(shown, np.take_along_axis(odds / odds.sum(1)[:, None], shown, 1))


def explored(world, share=0.3):
    """By freshrank's rules: a position may go to a draw, which moves the later entries down."""
    random, items = world.random, len(world.names)
    shown = (-world.scores).argsort()[:, :SIZE]
    draws = np.where(
        random.random(shown.shape) < share, random.integers(items, size=shown.shape), -1
    )
    is_drawn = (draws >= 0) & ~(draws[:, :, None] == shown[:, None]).any(2)
    is_drawn &= ~np.tril(draws[:, :, None] == draws[:, None], -1).any(2)
    own = np.take_along_axis(shown, ((~is_drawn).cumsum(1) - 1).clip(0), 1)
    chance = share / items * (1 - share / items) ** np.arange(SIZE)
    return world.log(np.where(is_drawn, draws, own), np.where(is_drawn, chance, np.nan))


def served(world, learner=None):
    """freshrank's own lists, which are sent back to it as they were published."""
    rows = []
    with learner or Learner(**SERVING) as learner:
        for name in world.names:
            learner.item(name)
        for number, user in enumerate(world.user):
            ts, listed = START_MS + 1000 * number, learner.recommend(user).items
            learner.impression(user, listed, ts=ts, id=number)
            for at, entry in enumerate(listed):
                click = (
                    world.random.random() < world.chance[user, int(entry.item[1:])] * ATTENTION[at]
                )
                rows.append((int(user), entry.item, ts, int(click), at, entry.propensity))
                if click:
                    learner.click(user, entry.item, ts=ts + 500, impression=number)
            if number % 10 == 0:
                learner.advance()
    columns = ["user", "item", "ts", "click", "position", "propensity"]
    return pl.DataFrame(rows, columns, orient="row", infer_schema_length=None)


# Each logger, and the slates in one of its logs.
LOGGERS = {
    "shuffled": (shuffled, 2000),
    "reordered": (reordered, 2000),
    "drawn": (drawn, 5000),
    "explored": (explored, 2000),
    "served": (served, 1200),
}


def evaluated(log, settings=(), **asked):
    """The product's `Evaluation` of a log, its `Lists` and its `Design`."""
    question, settings = Question(**asked), load_settings(**SETTINGS | dict(settings))
    files, design = read_for(question, settings, log)
    return *evaluate(question, settings, files, design), design


def trial(logger, seed):
    """One log. For each contender and estimator: whether the interval of the rate holds the truth,
    whether that of the difference from the logged order does, the error, and the margin."""
    make, slates = LOGGERS[logger]
    log = make(world := World(seed, slates))
    found, lists, design = evaluated(log)
    assert found.design == ("explored" if logger == "served" else logger)
    outcomes = {}
    for name, choices in lists.choices.items():
        truth, logged = (
            world.truth(log, design, choices.judged, items)
            for items in (choices.item, design.slates.item)
        )
        for estimator, rate in found.contenders[name].rates.get("click", {}).items():
            outcomes[name, estimator] = (
                rate.low <= truth <= rate.high,
                rate.difference.low <= truth - logged <= rate.difference.high,
                rate.value - truth,
                (rate.high - rate.low) / 2,
            )
    return outcomes
