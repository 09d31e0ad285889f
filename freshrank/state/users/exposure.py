"""How often and when a user was shown each item, and when they clicked it."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.schema.features import unexposed


def exposure_of(seen: Ragged, users: Array, items: Array) -> Array:
    """[rows] EXPOSURE of `items`, each for that row of `ServingFeatures.seen` which `users` has."""
    exposure = unexposed(len(items))
    _look_up(seen, *(np.ascontiguousarray(one, np.int64) for one in (users, items)), exposure)
    return exposure


@kernel
def _look_up(seen: Ragged, users: Array, items: Array, out: Array) -> None:
    for row, user in enumerate(users):
        if not 0 <= user < len(seen.starts) - 1:
            raise IndexError("no such user among those whose items are given")
        at, size = seen.starts[user], seen.starts[user + 1] - seen.starts[user]
        while size > 1:
            half = size // 2
            at += half * (seen.values[at + half].item <= items[row])
            size -= half
        if size and seen.values[at].item == items[row]:
            found, own = seen.values[at], out[row]
            own.shown, own.since_shown_s = found.shown, found.since_shown_s
            own.since_clicked_s = found.since_clicked_s
