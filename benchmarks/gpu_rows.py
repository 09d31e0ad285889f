"""Made-up rows for `benchmarks.gpu`, from numpy alone: Zipf ids, and every sequence full."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged, take
from freshrank.models.unirec.inputs import NO_SLOT, Clicks, Histories
from freshrank.schema.features import Batch, Operation, Schedule
from freshrank.state.items.coclicks import Links

USERS = ITEMS = 100_000
_ITEM_EXPONENT = 0.75
_ATTRIBUTES, _PROFILE = np.array([50_000, 3, 14, 16, 46]), np.array([9, 8, 9, 8])  # their sizes
_NEIGHBOURS = 16


def rows(
    count: int, history: int, seed: int, heads: int = 2, slate: int = 1
) -> tuple[Batch, Array]:
    """A batch, and labels that follow the item's attributes. A `slate` of rows has one view."""
    random, batch = np.random.default_rng(seed), Batch.blank(count, history)
    views, item = batch.views, _zipf(random.random(count))
    views.history[:] = _zipf(random.random(views.history.shape))
    views.ages_s[:] = random.exponential(60, views.ages_s.shape).cumsum(2)
    facts = views.facts
    facts["user"] = 1 + random.integers(USERS, size=count)
    facts["ts"] = 1_700_000_000_000 + seed * count + np.arange(count)
    facts["variance"], facts["uniform"] = random.exponential(3600, count), facts["user"] % 2
    views = views._replace(
        context=_tokens(random.integers(6, size=count), np.array([6]), first_field=1),
        profile=_tokens(facts["user"], _PROFILE, first_field=10),
    )
    views = take(views, np.arange(count) // slate * slate)
    chances = np.outer(0.2 + 0.2 * (item % 3), [1, 0.05, *[0.5] * (heads - 2)])
    labels = (random.random((count, heads)) < chances).astype(np.float32)
    return Batch.of(views, item, batch.position, _tokens(item, _ATTRIBUTES, first_field=20)), labels


def catalogue() -> Batch:
    """A row for each item."""
    items = np.arange(1, ITEMS + 1)
    return Batch.blank(ITEMS, 1)._replace(item=items, attributes=attributes(items))


def schedule(labels: Array, lag: int) -> Schedule:
    """Each row is learned `lag` rows after it is shown."""
    row = np.tile(np.arange(len(labels)), 2)
    operation = np.int8([Operation.PREDICT, Operation.LEARN]).repeat(len(labels))
    order = np.argsort(row + lag * operation.astype(int), kind="stable")
    return Schedule(operation[order], row[order], np.vstack([0 * labels, labels])[order])


def attributes(items: Array) -> Ragged:
    """Key 0, which is no item, has none."""
    tokens = _tokens(items[items != 0], _ATTRIBUTES, first_field=20)
    return Ragged.sized((items != 0) * len(_ATTRIBUTES), tokens.values)


def clicks(batch: Batch) -> Clicks:
    return Clicks(batch.item, Histories.of(batch.views))


class Items:
    """What UniRec asks about the items. Item k has slot k - 1, and is the k-th most clicked."""

    capacity = ITEMS

    def slots(self, keys: Array) -> Array:
        return np.where(keys == 0, NO_SLOT, keys - 1)

    def keys(self, slots: Array) -> Array:
        return slots + 1

    def census(self) -> tuple[int, float]:
        return ITEMS, 1.0

    def draw(self, evenly: Array, by_trend: Array) -> Array:
        return np.append((evenly * ITEMS).astype(np.int64), _zipf(by_trend) - 1)

    def frequencies(self, slots: Array) -> Array:
        return ITEMS / (2.0 + slots) ** _ITEM_EXPONENT

    def are_frequent(self, slots: Array) -> Array:
        return (slots != NO_SLOT) & (slots < 0.3 * ITEMS)

    def links(self, slots: Array) -> Links:
        near = (slots[:, None] + np.arange(1, _NEIGHBOURS + 1)) % ITEMS
        return Links(near, np.ones(near.shape, np.float32), np.full(near.shape, 60, np.float32))


def _zipf(points: Array) -> Array:
    """The item under each point from 0 to 1."""
    return 1 + (ITEMS * points ** (1 / (1 - _ITEM_EXPONENT))).astype(np.int64)


def _tokens(ids: Array, sizes: Array, first_field: int) -> Ragged:
    values = (first_field + np.arange(len(sizes)) << 40) + ids[:, None] % sizes
    return Ragged.sized(np.full(len(ids), len(sizes)), values.ravel())
