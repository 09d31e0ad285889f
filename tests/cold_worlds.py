"""Simulated logs where only a profile, a title or a vector tells what a new user or item gets."""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

import freshrank
from freshrank.kernels.quality import measure

START_MS = 1_767_225_600_000
DECLARED = {"title": "text", "emb": "vector"}
TOPICS, SHOWINGS, REGULARS = 8, 4, 100


class World(NamedTuple):
    log: pl.DataFrame
    chances: np.ndarray
    items: pl.DataFrame | None
    users: pl.DataFrame | None


def world_of(rng, user, item, logits, items=None, users=None):
    chances = 1 / (1 + np.exp(1 - logits))
    log = pl.DataFrame(
        {
            "user": user,
            "item": item,
            "ts": START_MS + 1000 * np.arange(len(user)),
            "click": rng.random(len(user)) < chances,
        }
    )
    return World(log, chances, numbered("item", items), numbered("user", users))


def numbered(key, columns):
    return columns and pl.DataFrame(columns).with_row_index(key)


def regulars_and_new_items(rng, rows):
    """Each item is shown a few times running, before any of its labels is in, and never again."""
    return rng.integers(REGULARS, size=rows), np.arange(rows) // SHOWINGS, -(-rows // SHOWINGS)


def labelled(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def embedded(rng, factors, size=384):
    """Like real ones: a large common mean, a falling spectrum, a rogue number, any scale."""
    axes = np.linalg.qr(rng.normal(size=(size, size))).Q
    spread = rng.normal(size=(len(factors), size)) / np.arange(1, size + 1) ** 0.5
    spread[:, 2 : 2 + 2 * factors.shape[1] : 2] = factors / factors.std() * 0.4
    vectors = spread @ axes + rng.normal(size=size)
    vectors[:, 7] += rng.normal(size=len(factors))
    return (37 * vectors).astype(np.float32)


def titles(rng, telling, fillers=4):
    """With some of 5,000 words that tell nothing, a few of them very common."""
    others = rng.zipf(1.2, (len(telling), fillers)) % 5000
    pairs = zip(telling, others, strict=True)
    return [" ".join([*labelled("Key", own), *labelled("w", rest)]) for own, rest in pairs]


def profile(rng, rows, spelling="wants-"):
    """Users come once. One of their three attributes says which topic they want."""
    user, item = np.arange(rows) // 4, rng.integers(300, size=rows)
    wants, topic = rng.integers(TOPICS, size=user[-1] + 1), rng.integers(TOPICS, size=300)
    users = {
        "age": rng.integers(18, 80, len(wants)),
        "country": labelled("c", rng.integers(20, size=len(wants))),
        "wants": labelled(spelling, wants),
    }
    items = {"topic": labelled("t", topic), "author": labelled("a", rng.integers(40, size=300))}
    return world_of(rng, user, item, 3.0 * (wants[user] == topic[item]) - 0.5, items, users)


def title_quality(rng, rows):
    user, item, count = regulars_and_new_items(rng, rows)
    words, worth = rng.integers(300, size=(count, 3)), rng.normal(0, 0.7, 300)
    return world_of(rng, user, item, worth[words].sum(1)[item], {"title": titles(rng, words)})


def title_taste(rng, rows):
    """Each topic has 30 words, and each user likes two topics."""
    user, item, count = regulars_and_new_items(rng, rows)
    topic = rng.integers(TOPICS, size=count)
    words = 30 * topic[:, None] + rng.integers(30, size=(count, 4))
    return world_of(rng, user, item, likes(rng)[user, topic[item]], {"title": titles(rng, words)})


def likes(rng):
    return rng.permuted(np.tile([2.0, 2.0] + [-1.0] * (TOPICS - 2), (REGULARS, 1)), axis=1)


def vector_quality(rng, rows, size=384):
    """The hardest case for a linear model: every number counts, and none stands out."""
    user, item, count = regulars_and_new_items(rng, rows)
    vectors = rng.normal(size=(count, size)).astype(np.float32)
    logits = vectors @ rng.normal(0, 1.5 / size**0.5, size)
    return world_of(rng, user, item, logits[item], {"emb": vectors})


def embedding_quality(rng, rows):
    user, item, count = regulars_and_new_items(rng, rows)
    vectors = embedded(rng, rng.normal(size=(count, 40)))
    logits = (vectors - vectors.mean(0)) @ rng.normal(size=vectors.shape[1])
    return world_of(rng, user, item, 1.5 * (logits / logits.std())[item], {"emb": vectors})


def vector_taste(rng, rows):
    """A topic's vector, under as much noise."""
    user, item, count = regulars_and_new_items(rng, rows)
    topic = rng.integers(TOPICS, size=count)
    vectors = (rng.normal(size=(TOPICS, 384))[topic] + rng.normal(size=(count, 384))).astype("f4")
    return world_of(rng, user, item, likes(rng)[user, topic[item]], {"emb": vectors})


def embedding_taste(rng, rows):
    """Taste is six factors, among stronger directions that mean nothing."""
    user, item, count = regulars_and_new_items(rng, rows)
    factors, taste = rng.normal(size=(count, 6)), rng.normal(0, 0.7, (REGULARS, 6))
    logits = (factors[item] * taste[user]).sum(1)
    return world_of(rng, user, item, logits, {"emb": embedded(rng, factors)})


def user_embedding(rng, rows):
    """Users come once, with a vector that tells what they think of each topic."""
    user, item = np.arange(rows) // 4, rng.integers(300, size=rows)
    taste, topic = rng.normal(size=(user[-1] + 1, TOPICS)), rng.integers(TOPICS, size=300)
    items, users = {"topic": labelled("t", topic)}, {"emb": embedded(rng, taste)}
    return world_of(rng, user, item, 1.5 * taste[user, topic[item]], items, users)


def two_towers(rng, rows):
    """Both are new, and their vectors come from one model."""
    user, item = np.arange(rows) // 4, rng.permutation(rows) // 4
    of_users, of_items = rng.normal(size=(2, user[-1] + 1, 64)).astype(np.float32)
    logits = 1.5 / 8 * (of_users[user] * of_items[item]).sum(1)
    return world_of(rng, user, item, logits, {"emb": of_items + 3}, {"emb": of_users / 50})


WORLDS = {  # with the rows that each is judged on
    "profile": (profile, 12_000),
    "equal_values": (partial(profile, spelling="t"), 12_000),
    **{
        make.__name__: (make, 40_000)
        for make in (
            *(title_quality, title_taste, vector_quality, embedding_quality),
            *(vector_taste, embedding_taste, user_embedding, two_towers),
        )
    },
}


def gain(world, **settings):
    """On the second half: the model's AUC above .5, as a share of the true chances'."""
    with freshrank.Learner(attributes=DECLARED, **settings) as learner:
        figures = learner.learn(world.log, items=world.items, users=world.users)
    half = slice(len(world.chances) // 2, None)
    clicks = world.log["click"].to_numpy()[half]
    ours, best = (
        measure(clicks, chances[half]).auc for chances in (figures.scores.p_click, world.chances)
    )
    return (ours - 0.5) / (best - 0.5)
