"""Which trainer owns which partitions. They are dealt by the CPU time that each kind of work takes.

The last trainer learns UniRec, also while it waits for the others. The followers do nothing else
while the leader reads, judges and publishes.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.schema.examples import SERIAL_BITS

# CPU seconds of learning a backlog before the shares are looked at. Each deal doubles them.
_FIRST_LOOK_S, _LONGEST_LOOK_S = 4.0, 600.0
_WORTH_MOVING = 0.93  # of the present time


class Shares(msgspec.Struct, frozen=True):
    """How many partitions each rank has, in their order. Only the last can have none."""

    counts: list[int]
    number: int = 0  # of the deal

    @property
    def trainers(self) -> int:
        return len(self.counts)

    @property
    def learners(self) -> int:
        """How many of them learn the rankers."""
        return self.trainers - (not self.counts[-1])

    def fraction(self, rank: int) -> float:
        return self.counts[rank] / sum(self.counts)

    def owners_of(self, serials: Array) -> Array:
        """The rank that has each serial's partition."""
        by_partition = np.repeat(np.arange(self.trainers), self.counts)
        owners: Array = by_partition.take(serials >> SERIAL_BITS, mode="wrap")
        return owners


class Costs(NamedTuple):
    """The CPU time of each kind of work, on the same examples."""

    leading: float = 0
    rankers: float = 0  # in all trainers
    unirec: float = 0
    merging: float = 0  # in each, if several learn the rankers

    def time_of(self, counts: list[int]) -> float:
        """How long those examples take with these shares."""
        merging = self.merging * (np.count_nonzero(counts) > 1)
        own = [bool(count) * merging + self.rankers * count / sum(counts) for count in counts]
        return float(max(self.leading + max(own), self.unirec + own[-1]))


_USUAL = Costs(0.12, 0.6, 0.28, 0.06)  # of the default models, until they have been measured


class Dealer:
    """Gives the first shares, and better ones once the costs have been measured."""

    def __init__(self, settings: Settings, trainers: int, partitions: int) -> None:
        self._trainers, self._partitions = trainers, partitions
        self._apart, self._has_unirec = settings.unirec_apart, settings.learned_retrieval
        self._look_s = _FIRST_LOOK_S
        self._costs = Costs()
        self._merging = _USUAL.merging / _USUAL.rankers  # as last measured

    def first(self) -> Shares:
        return Shares(self.best(_USUAL._replace(unirec=_USUAL.unirec * self._has_unirec)))

    def note(self, costs: Costs) -> None:
        self._costs = Costs(*map(sum, zip(self._costs, costs, strict=True)))

    def better_than(self, shares: Shares) -> Shares | None:
        if self._costs.rankers + self._costs.unirec < self._look_s:
            return None
        costs, self._costs = self._costs, Costs()
        if shares.learners > 1 and costs.rankers:
            self._merging = costs.merging / costs.rankers
        costs = costs._replace(merging=self._merging * costs.rankers)
        best = self.best(costs)
        new, old = costs.time_of(best), costs.time_of(shares.counts)
        if new >= _WORTH_MOVING * old:
            return None
        self._look_s = min(2 * self._look_s, _LONGEST_LOOK_S)
        return Shares(best, shares.number + 1)

    def best(self, costs: Costs) -> list[int]:
        """The others' shares are even, and the leader's is the smallest of them."""
        others, partitions = self._trainers - 1, self._partitions
        least = 0 if self._has_unirec else 1
        most = 0 if self._apart else min(-(-partitions // self._trainers), partitions - others)
        choices = [
            [*((partitions - last + rank) // others for rank in range(others)), last]
            for last in range(least, most + 1)
        ]
        # Of two that are as fast, the one that leaves the last trainer more.
        return min(reversed(choices), key=costs.time_of)


def check_trainers(settings: Settings, partitions: int) -> None:
    if settings.unirec_apart and not (settings.learned_retrieval and settings.trainers > 1):
        raise FreshrankError("unirec_apart needs learned_retrieval, and trainers of 2 or more")
    if settings.trainers - settings.unirec_apart > partitions:
        raise FreshrankError(
            f"trainers ({settings.trainers}) must be at most the deployment's {partitions} "
            "partitions, and one more with unirec_apart, since each takes whole ones"
        )
