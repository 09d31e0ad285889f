"""Exploration: a few positions of each list go to random items, whose chances are exact."""

from typing import NamedTuple

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, routine
from freshrank.schema.tokens import mix

_WHETHER, _WHICH_POOL, _WHICH_KEY = range(3)  # the dice of one position
_SIDES = 2.0**63


class Draws(NamedTuple):
    """The items that exploration drew. Each array is [users, positions], with 0 for no draw."""

    keys: Array
    propensities: Array  # the chance that this item was drawn for this position


def draw(
    candidates: Array,
    new: Array,
    eligible: EligibleItems,
    excluded: Ragged,
    seeds: Array,
    positions: int,
    share: float,
) -> Draws:
    """Each position, with chance `share`, picks one of three pools and then one of its keys.

    The pools are the user's candidates, their new items and all eligible items. The positions draw
    independently, and only an item's first draw counts. A draw that cannot be used is void and
    never made again, which would change the other items' chances.
    """
    dice, exploring = _roll(seeds, candidates, positions, share)
    draws = Draws(np.zeros(exploring.shape, np.int64), np.zeros(exploring.shape))
    draws.keys[exploring] = eligible.draw(dice[exploring, _WHICH_KEY])
    _settle(draws, dice, candidates, new, len(eligible), excluded, share)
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
def _settle(
    draws: Draws,
    dice: Array,
    candidates: Array,
    new: Array,
    eligible: int,
    excluded: Ragged,
    share: float,
) -> None:
    """Each exploring position comes with an eligible item, should it pick that pool."""
    for user in range(len(dice)):
        keys = draws.keys[user]
        barred = excluded.values[excluded.starts[user] : excluded.starts[user + 1]]
        own = candidates[user, : _size(candidates[user])], new[user, : _size(new[user])]
        pools = 3 if len(own[1]) else 2
        for position in range(len(keys)):
            key, picked = keys[position], dice[user, position, _WHICH_POOL] % pools
            if not key:
                continue
            if picked:
                key = own[picked - 1][dice[user, position, _WHICH_KEY] % len(own[picked - 1])]
            chance = 1 / eligible
            for pool in own:
                chance += 1 / len(pool) if _holds(pool, key) else 0
            chance *= share / pools
            void = _holds(barred, key) or _holds(keys[:position], key)
            keys[position] = 0 if void else key
            draws.propensities[user, position] = 0 if void else chance * (1 - chance) ** position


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
