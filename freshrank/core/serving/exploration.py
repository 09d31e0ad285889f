"""Exploration: a few positions of each list go to random items, whose chances are exact."""

from typing import NamedTuple

import numpy as np

from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.variety import Variety
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.schema.tokens import mix

_WHETHER, _WHICH_POOL, _WHICH_KEY = range(3)  # the dice of one position
_SIDES = 2.0**63


class Draws(NamedTuple):
    """The items that exploration drew. Each array is [users, positions], with 0 for no draw."""

    keys: Array
    propensities: Array  # the chance that this item was drawn for this position


class _Pools(NamedTuple):
    """What one user's draws come from. Each pool is as likely, and so is each key within one."""

    view: ItemView
    own: list[Array]  # keys: their candidates and, if there are any, their new items

    def pick(self, dice: Array) -> int:
        if not (pool := dice[_WHICH_POOL] % (len(self.own) + 1)):
            return int(self.view.draw(dice[_WHICH_KEY:])[0])
        keys = self.own[pool - 1]
        return int(keys[dice[_WHICH_KEY] % len(keys)])

    def chance(self, in_view: int, in_own: list[Array]) -> float:
        """That a pick is one of some items, given their count in the view, and pools' masks."""
        own = sum(np.count_nonzero(mask) / len(mask) for mask in in_own)
        return float(in_view / len(self.view) + own) / (len(self.own) + 1)


def draw(
    candidates: Array,
    new: Array,
    query: Query,
    seeds: Array,
    positions: int,
    share: float,
    variety: Variety | None = None,
) -> Draws:
    """Each position, with chance `share`, picks one of three pools and then one of its keys.

    The pools are the user's candidates, their new items and all the items of their view. The
    positions draw independently, and only an item's first draw counts. Under `max_per`, only the
    first of any that share a value does. A draw that cannot be used is void and never made again,
    which would change the other items' chances.
    """
    dice, exploring = _roll(seeds, candidates, positions, share)
    draws = Draws(np.zeros(exploring.shape, np.int64), np.zeros(exploring.shape))
    if not exploring.any():
        return draws
    picks: dict[int, tuple[_Pools, list[int]]] = {}
    views = {user: view for view, rows in query.groups for user in rows.tolist()}
    for user, position in np.argwhere(exploring).tolist():
        if user not in picks:
            own = [keys[keys != 0] for keys in (candidates[user], new[user]) if keys[0]]
            picks[user] = _Pools(views[user], own), []
        pools, earlier = picks[user]
        key = pools.pick(dice[user, position])
        is_void = key in earlier or key in query.excluded.row(user)
        chance = spoiling = share * pools.chance(1, [keys == key for keys in pools.own])
        if variety and position and not is_void:
            alike = variety.alike(key, np.concatenate([*pools.own, np.array(earlier, np.int64)]))
            *in_own, in_earlier = np.split(alike, np.cumsum(list(map(len, pools.own))))
            is_void = bool(in_earlier.any())
            spoiling = share * pools.chance(variety.count_alike(key, pools.view), in_own)
        earlier.append(key)
        if not is_void:
            draws.keys[user, position] = key
            draws.propensities[user, position] = chance * (1 - spoiling) ** position
    return draws


@kernel
def _roll(seeds: Array, candidates: Array, positions: int, share: float) -> tuple[Array, Array]:
    """Each user's row of `seeds` decides all of their dice."""
    dice = np.zeros((len(seeds), positions, 3), np.int64)
    exploring = np.zeros((len(seeds), positions), np.bool_)
    for user in range(len(seeds)):
        state = 0
        for seed in seeds[user]:
            state = mix(state, seed)
        for position in range(min(positions, _size(candidates[user]))):
            for die in range(3):
                dice[user, position, die] = mix(state, 3 * position + die)
            exploring[user, position] = dice[user, position, _WHETHER] / _SIDES < share
    return dice, exploring


@kernel
def interleave(best: Array, keys: Array, candidates: int) -> Array:
    """For each user and position, which column of `keys` takes it, or -1 past the list's end.

    A row of `keys` holds the `candidates`, whose `best` columns are given, and then the draws.
    """
    columns = np.full(best.shape, -1)
    chosen = np.empty(best.shape[1], np.int64)
    for user in range(len(best)):
        for rank, column in enumerate(best[user]):
            chosen[rank] = keys[user, column]
        rank = 0
        for position in range(_size(chosen)):
            drawn = keys[user, candidates + position]
            # An item that the ranker chose has another way into the list, so its draw is void.
            if drawn and not _holds(chosen, drawn):
                columns[user, position] = candidates + position
            else:
                columns[user, position] = best[user, rank]
                rank += 1
    return columns


@routine
def _size(padded: Array) -> int:
    size = len(padded)
    while size and not padded[size - 1]:
        size -= 1
    return size


@routine
def _holds(keys: Array, key: int) -> bool:
    found = False
    for i in range(len(keys)):
        found |= keys[i] == key
    return found
