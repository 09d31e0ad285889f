"""Give a few places of each list to chance, and say exactly what that chance was."""

from typing import NamedTuple

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, routine
from freshrank.schema.tokens import mix

_WHETHER, _WHICH_POOL, _WHICH_KEY = range(3)  # the dice of one place
_SIDES = 2.0**63


class Draws(NamedTuple):
    """A row for each user and a column for each place, with 0 where none was drawn."""

    keys: Array
    propensities: Array  # the chance that this item was drawn for this place


def draw(
    candidates: Array,
    new: Array,
    offer: EligibleItems,
    excluded: Ragged,
    seeds: Array,
    places: int,
    share: float,
) -> Draws:
    """Each place, with chance `share`, picks one of three pools and then one of its keys.

    The pools are the user's candidates, their new items and the whole offer. The places draw
    independently, and only an item's first draw counts. A draw that cannot be used is void and
    never made again, which would change the other items' chances.
    """
    dice, exploring = _roll(seeds, candidates, places, share)
    draws = Draws(np.zeros(exploring.shape, np.int64), np.zeros(exploring.shape))
    draws.keys[exploring] = offer.draw(dice[exploring, _WHICH_KEY])
    _settle(draws, dice, candidates, new, len(offer), excluded, share)
    return draws


@kernel
def _roll(seeds: Array, candidates: Array, places: int, share: float) -> tuple[Array, Array]:
    """Each user's row of `seeds` decides all of their dice."""
    dice = np.zeros((len(seeds), places, 3), np.int64)
    exploring = np.zeros((len(seeds), places), np.bool_)
    for user in range(len(seeds)):
        state = 0
        for seed in seeds[user]:
            state = mix(state, seed)
        for place in range(min(places, _size(candidates[user]))):
            for die in range(3):
                dice[user, place, die] = mix(state, 3 * place + die)
            exploring[user, place] = dice[user, place, _WHETHER] / _SIDES < share
    return dice, exploring


@kernel
def _settle(
    draws: Draws,
    dice: Array,
    candidates: Array,
    new: Array,
    offered: int,
    excluded: Ragged,
    share: float,
) -> None:
    """Each exploring place comes with a key from the whole offer, should it pick that pool."""
    for user in range(len(dice)):
        keys = draws.keys[user]
        barred = excluded.values[excluded.starts[user] : excluded.starts[user + 1]]
        own = candidates[user, : _size(candidates[user])], new[user, : _size(new[user])]
        pools = 3 if len(own[1]) else 2
        for place in range(len(keys)):
            key, picked = keys[place], dice[user, place, _WHICH_POOL] % pools
            if not key:
                continue
            if picked:
                key = own[picked - 1][dice[user, place, _WHICH_KEY] % len(own[picked - 1])]
            chance = 1 / offered
            for pool in own:
                chance += 1 / len(pool) if _holds(pool, key) else 0
            chance *= share / pools
            void = _holds(barred, key) or _holds(keys[:place], key)
            keys[place] = 0 if void else key
            draws.propensities[user, place] = 0 if void else chance * (1 - chance) ** place


@kernel
def interleave(best: Array, keys: Array, candidates: int) -> Array:
    """For each user and place, which column of `keys` takes it, or -1 past the list's end.

    A row of `keys` holds the `candidates`, whose `best` columns are given, and then the draws.
    """
    columns = np.full(best.shape, -1)
    chosen = np.empty(best.shape[1], np.int64)
    for user in range(len(best)):
        for rank, column in enumerate(best[user]):
            chosen[rank] = keys[user, column]
        rank = 0
        for place in range(_size(chosen)):
            drawn = keys[user, candidates + place]
            # An item that the ranker chose has another way into the list, so its draw is void.
            if drawn and not _holds(chosen, drawn):
                columns[user, place] = candidates + place
            else:
                columns[user, place] = best[user, rank]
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
