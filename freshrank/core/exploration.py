"""Give a few places of each list to chance, and say exactly what that chance was."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array


class Draw(NamedTuple):
    place: int
    key: int
    propensity: float  # the chance that this item was drawn for this place


def draw(
    pools: Sequence[Array], places: int, share: float, random: np.random.Generator
) -> list[Draw]:
    """Each place, with chance `share`, picks one of the sorted pools and then one of its keys.

    The places draw independently, and only an item's first draw counts. The caller voids a draw
    that it cannot use and never draws again, which would change the other items' chances.
    """
    pools = [pool for pool in pools if len(pool)]
    draws: dict[int, Draw] = {}
    for place in np.flatnonzero(random.random(places if pools else 0) < share).tolist():
        chosen = pools[random.integers(len(pools))]
        key = int(chosen[random.integers(len(chosen))])
        chance = share / len(pools) * sum(1 / len(pool) for pool in pools if _holds(pool, key))
        draws.setdefault(key, Draw(place, key, chance * (1 - chance) ** place))
    return list(draws.values())


def _holds(pool: Array, key: int) -> bool:
    return bool(pool.take(pool.searchsorted(key), mode="clip") == key)
