"""Which trainer owns which partitions, and how a batch is dealt out and cut into rounds."""

import numpy as np

from freshrank.core.sharing.member import Lesson
from freshrank.core.training.assembly import NO_ROW, OPERATIONS, paired
from freshrank.core.training.influence import PRIVATE
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions
from freshrank.kernels.columns import Array, concat, take
from freshrank.kernels.key_index import MISSING, KeyIndex
from freshrank.schema.examples import NO_FEATURES, NO_VIEW, SERIAL_BITS, Examples
from freshrank.schema.features import Operation

# A round's labels. The sum of longer rounds overshoots: more so with more trainers, and while the
# model is young. In busy times a few trainers take longer ones for speed, as minibatches grow.
_USUAL, _LEAST, _OF_ALL_LEARNED = 1024, 64, 1 / 32
_WHEN_BUSY, _BUSY_PER_MS, _FEW = 2048, 0.5, 4


def owners_of(serials: Array, trainers: int) -> Array:
    """The rank that has each serial's partition."""
    owners: Array = (serials >> SERIAL_BITS) % trainers
    return owners


def round_starts(steps: Array, learned: int, trainers: int) -> Array:
    """Where each round begins among the steps, and where the last ends. They are about equal."""
    operation = OPERATIONS.take(steps["kind"])
    labels = np.flatnonzero((operation == Operation.LEARN) | (operation == Operation.CORRECT))
    is_busy = len(labels) and len(labels) > _BUSY_PER_MS * np.ptp(steps["at"][labels])
    most = _WHEN_BUSY if is_busy and trainers <= _FEW else _USUAL
    size = min(max(learned * _OF_ALL_LEARNED, _LEAST), most)
    rounds = max(int(np.ceil(len(labels) / size)), 1)
    return np.array([0, *labels[np.arange(1, rounds) * len(labels) // rounds], len(steps)])


def deal(
    examples: Examples, clicks: Array, released: Released, starts: Array, trainers: int
) -> list[tuple[Examples, Lesson]]:
    """For each rank, its steps with just the views and features that they use."""
    steps = concat([clicks, released.steps])
    # The label guard makes a held window's step anew, and fills in only what a label needs.
    steps["features_row"][steps["view_row"] == NO_VIEW] = NO_FEATURES
    owners, dealt = owners_of(steps["serial"], trainers), []
    for rank in range(trainers):
        rows = np.flatnonzero(owners == rank)
        own = examples._replace(item_names={}).only(take(steps, rows))
        count = int(np.searchsorted(rows, len(clicks)))
        rows = rows[count:] - len(clicks)
        rest = Released(own.steps[count:], *(take(column, rows) for column in released[1:]))
        dealt.append((own, Lesson(own.steps[:count], rest, np.searchsorted(rows, starts))))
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
