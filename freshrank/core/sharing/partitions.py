"""How a batch is dealt out by its partitions, and cut into rounds."""

import numpy as np

from freshrank.core.sharing.group import LEADER
from freshrank.core.sharing.member import USUAL_ROUND, Lesson
from freshrank.core.sharing.shares import Shares
from freshrank.core.training.assembly import NO_ROW, OPERATIONS, paired
from freshrank.core.training.influence import PRIVATE
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions
from freshrank.kernels.columns import Array, take
from freshrank.kernels.key_index import MISSING, KeyIndex
from freshrank.schema.examples import NO_FEATURES, NO_VIEW, Examples
from freshrank.schema.features import Operation

# A round's labels. The sum of longer rounds overshoots: more so with more trainers, and while the
# model is young. In busy times a few trainers take longer ones for speed, as minibatches grow.
_LEAST, _OF_ALL_LEARNED = 256, 1 / 32
_WHEN_BUSY, _BUSY_PER_MS, _FEW = 2048, 0.5, 4
_MOST_SAMPLED = 4  # times as many, where the rankers study only a sample of the slates


def round_starts(steps: Array, learned: int, trainers: int, studied: float) -> Array:
    """Where each round begins among the steps, and where the last ends. They are about equal.

    `studied` is the share of the latest rows that the rankers did not skim.
    """
    operation = OPERATIONS.take(steps["kind"])
    labels = np.flatnonzero((operation == Operation.LEARN) | (operation == Operation.CORRECT))
    is_busy = len(labels) and len(labels) > _BUSY_PER_MS * np.ptp(steps["at"][labels])
    most = _WHEN_BUSY if is_busy and trainers <= _FEW else USUAL_ROUND
    stretch = 1 / max(studied, 1 / _MOST_SAMPLED) if is_busy else 1
    size = min(max(learned * _OF_ALL_LEARNED, _LEAST), most * stretch)
    rounds = max(int(np.ceil(len(labels) / size)), 1)
    return np.array([0, *labels[np.arange(1, rounds) * len(labels) // rounds], len(steps)])


def deal(
    examples: Examples, released: Released, starts: Array, shares: Shares
) -> list[tuple[Examples, Lesson]]:
    """For each rank, its steps with just the views and features that they use."""
    owners, dealt = shares.owners_of(released.steps["serial"]), []
    for rank in range(shares.trainers):
        rows = np.flatnonzero(owners == rank)
        own = take(released, rows)
        # The label guard makes a held window's step anew, and fills in only what a label needs.
        own.steps["features_row"][own.steps["view_row"] == NO_VIEW] = NO_FEATURES
        used = examples if rank == LEADER else examples._replace(item_names={}).only(own.steps)
        dealt.append((used, Lesson(own, np.searchsorted(rows, starts))))
    return dealt


class SpreadImpressions(OpenImpressions):
    """The leader's open impressions. Of the followers' it has only the serials and the says."""

    def __init__(self, serials: Array, says: Array) -> None:
        super().__init__()
        self._away = {say: KeyIndex() for say in range(PRIVATE, PRIVATE + 3)}
        self._add_away(serials, says)

    def __len__(self) -> int:
        return super().__len__() + sum(map(len, self._away.values()))

    def says(self, serials: Array) -> Array:
        says = super().says(serials)
        for say, index in self._away.items():
            says[index.find(serials) != MISSING] = say
        return says

    def serials(self) -> Array:
        return np.concatenate([super().serials(), *(one.keys() for one in self._away.values())])

    def follow(self, released: Released) -> None:
        """Open and close what these steps will in a follower."""
        serials, (shown, closed, matches) = released.steps["serial"], paired(released.steps)
        for index in self._away.values():
            index.pop(serials[closed[matches == NO_ROW]])
        still_open = np.setdiff1d(shown, matches, assume_unique=True)
        self._add_away(serials[still_open], released.says[still_open])

    def _add_away(self, serials: Array, says: Array) -> None:
        for say, index in self._away.items():
            index.add(serials[says == say])
