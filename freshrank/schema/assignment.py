"""Which arm serves each user. It loads no Numba, since clients ask it too."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from freshrank.schema.keys import key_of

CONTROL_ARM = "control"  # the top level's settings, which serve whoever no other arm does
BUCKETS = 10_000  # users are hashed to these, so a share is a whole number of them

Spans = list[tuple[int, int]]  # of buckets, each from its start up to its stop


def buckets_of(users: NDArray[Any]) -> NDArray[np.int64]:
    """For users' keys. Their low bits choose samples elsewhere, so these are left out."""
    return (users.astype(np.int64) >> 31) % BUCKETS


class Assignment(msgspec.Struct, frozen=True):
    """The split of the users at one time. The trainer decides it, and each version carries it."""

    reserved: dict[str, Spans] = {}  # by arm; the control has all the other buckets
    serving: list[str] = []  # the arms that take their users; the control stands in for the rest
    external: list[str] = []
    promoted: str | None = None  # it has every user, and `reserved` waits for an undo
    since_ms: int = 0  # when a user last changed arm

    def with_shares(self, shares: Mapping[str, float]) -> Self:
        """An arm keeps the buckets that it has, so only the users of a changed share move.

        Arms grow into the control's highest buckets, and give back their own lowest.
        """
        owners = np.full(BUCKETS, "", object)
        wanted = {name: round(shares[name] * BUCKETS) for name in sorted(shares)}
        for name, count in wanted.items():
            own = [n for start, stop in self.reserved.get(name, ()) for n in range(start, stop)]
            owners[own[max(len(own) - count, 0) :]] = name
        for name, count in wanted.items():
            free = np.flatnonzero(owners == "")[::-1]
            owners[free[: count - np.count_nonzero(owners == name)]] = name
        reserved = {name: spans_of(owners == name) for name in wanted}
        return msgspec.structs.replace(self, reserved=reserved)

    def owners(self) -> NDArray[Any]:
        """[BUCKETS] the name of the arm that serves each."""
        owners = np.full(BUCKETS, self.promoted or CONTROL_ARM, object)
        for name, start, stop in self._taken():
            owners[start:stop] = name
        return owners

    def describe(self) -> str:
        """Each arm's share of the users, in words."""
        shares = zip(*np.unique(self.owners(), return_counts=True), strict=True)
        return ", ".join(f"{name} {100 * count / BUCKETS:g}%" for name, count in shares)

    def arm_of(self, user: str) -> str:
        bucket = buckets_of(np.array(key_of(user)))
        own = (name for name, start, stop in self._taken() if start <= bucket < stop)
        return next(own, self.promoted or CONTROL_ARM)

    def _taken(self) -> Iterator[tuple[str, int, int]]:
        """Each span that is not left to the control or the promoted arm, after its arm."""
        for name in () if self.promoted else self.serving:
            yield from ((name, *span) for span in self.reserved.get(name, ()))


def spans_of(is_own: NDArray[np.bool_]) -> Spans:
    edges = np.flatnonzero(np.diff(is_own, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
