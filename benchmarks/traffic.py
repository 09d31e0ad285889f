"""Simulated traffic with KuaiRand's shape, for the speed benchmarks.

The Zipf exponents are maximum-likelihood fits to the ranks of that log's users and items. The
fields, their sizes and the feedback rates are that log's too. Labels follow a user's eagerness, an
item's appeal and a taste for tags, so that the models have something to learn. `FEED` has the
shape of a busy feed instead.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

USER_EXPONENT, ITEM_EXPONENT = 0.51, 0.75
START_MS = 1_700_000_000_000
FEEDBACK_DELAY_MS = 10_000
_TABS = {1: 0.76, 0: 0.09, 4: 0.06, 6: 0.05, 2: 0.03, 8: 0.01}
_PROFILE = {"activity": 9, "follows": 8, "fans": 9, "registered": 8}
_TAGS, _TASTES = 46, 16
# The settings of further kinds of feedback, and the share of the clicks that have each.
_ACTIONS = {"like": ({}, 0.1), "share": ({}, 0.02), "watch_ms": ({"value": True}, 1.0)}


@dataclass(frozen=True)
class Traffic:
    """The defaults make just over 2,000,000 events, with 2,000 in each second of event time."""

    impressions: int = 1_400_000
    user_count: int = 100_000
    item_count: int = 100_000
    impressions_per_s: float = 1400
    click_rate: float = 0.442
    dislike_rate: float = 0.0008
    seed: int = 0
    slate: int = 1  # items shown at once; `impressions` counts each of them
    has_actions: bool = False  # likes, shares and watch time; they change no other column

    @cached_property
    def log(self) -> pl.DataFrame:
        """A flat log. A row's feedback happens FEEDBACK_DELAY_MS after it."""
        random, size = np.random.default_rng([self.seed, 0]), self.impressions
        visit = np.arange(size) // self.slate * self.slate  # the first row of each row's slate
        user = _zipf(random, self.user_count, USER_EXPONENT, size)[visit]
        item = _zipf(random, self.item_count, ITEM_EXPONENT, size)
        tastes = random.normal(0, 0.5, (_TASTES, _TAGS))
        liking = (
            random.normal(0, 0.8, self.user_count)[user]
            + random.normal(0, 0.6, self.item_count)[item]
            + tastes[user % _TASTES, self._first_tags[item]]
            + random.logistic(size=size)
        )
        gaps_ms = random.exponential(1000 / self.impressions_per_s, size)
        log = pl.DataFrame(
            {
                "user": user,
                "item": item,
                "ts": START_MS + gaps_ms.cumsum().astype(np.int64)[visit],
                "click": (liking > np.quantile(liking, 1 - self.click_rate)).astype(np.int8),
                "dislike": (liking < np.quantile(liking, self.dislike_rate)).astype(np.int8),
                "context.tab": random.choice(list(_TABS), size, p=list(_TABS.values()))[visit],
            }
        )
        for name, (kind, share) in _ACTIONS.items() if self.has_actions else ():
            keenness = np.where(
                log["click"], liking + random.logistic(size=size), liking.min() - 99
            )
            has_it = keenness >= np.sort(keenness)[-max(round(share * log["click"].sum()), 1)]
            value = random.lognormal(8 + liking / 4, 1) if kind else 1
            log = log.with_columns(pl.Series(name, (has_it * value).astype(np.int64)))
        return log.with_columns(position=np.arange(size) - visit) if self.slate > 1 else log

    @cached_property
    def items(self) -> pl.DataFrame:
        random, size = np.random.default_rng([self.seed, 1]), self.item_count
        first = self._first_tags.astype(str)
        both = first + "|" + random.integers(_TAGS, size=size).astype(str)
        return pl.DataFrame(
            {
                "item": np.arange(size),
                "author": random.integers(3 * size, size=size),
                "video_type": random.choice(
                    ["NORMAL", "AD", "UNKNOWN"], size, p=[0.98, 0.01, 0.01]
                ),
                "upload_type": "upload" + _zipf(random, 14, 1.5, size).astype(str),
                "duration_ms": random.lognormal(11, 0.9, size).astype(np.int64),
                "tags": np.where(random.random(size) < 0.24, both, first),
            }
        )

    @cached_property
    def users(self) -> pl.DataFrame:
        random, size = np.random.default_rng([self.seed, 2]), self.user_count
        fields = {
            name: name + _zipf(random, n, 1, size).astype(str) for name, n in _PROFILE.items()
        }
        return pl.DataFrame({"user": np.arange(size), **fields})

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of impressions, clicks and dislikes."""
        return self.impressions, int(self.log["click"].sum()), int(self.log["dislike"].sum())

    def write(self, folder: Path) -> Path:
        """As `docs/logs.md` lays out a public log."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("log", "items", "users"):
            getattr(self, name).write_csv(folder / f"{name}.csv")
        return folder

    @cached_property
    def _first_tags(self) -> np.ndarray:
        return _zipf(np.random.default_rng([self.seed, 3]), _TAGS, 1, self.item_count)


# Slates of ten with 5% clicks, to so few users that their histories fill.
FEED = Traffic(400_000, 1000, 20_000, click_rate=0.05, slate=10, has_actions=True)
FEEDBACK = {name: kind for name, (kind, _) in _ACTIONS.items()}


def settings_for(traffic: Traffic) -> dict[str, object]:
    """The default `max_items` has room for 100,000 items. This has room for a million."""
    room = {"max_items": 1 << 21} if traffic.item_count > 100_000 else {}
    return room | ({"feedback": FEEDBACK} if traffic.has_actions else {})


def as_variables(settings: dict[str, object]) -> dict[str, str]:
    """The values as environment variables hold them."""
    return {
        name: json.dumps(one) if isinstance(one, dict) else str(one)
        for name, one in settings.items()
    }


def _zipf(random: np.random.Generator, ids: int, exponent: float, size: int) -> np.ndarray:
    weights = np.arange(1, ids + 1) ** -float(exponent)
    return random.permutation(ids)[random.choice(ids, size, p=weights / weights.sum())]
