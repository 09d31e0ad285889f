"""Counts each label that the trainer takes: for the feed, for its arm and for the tests."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.experiments.counts import Labels
from freshrank.core.experiments.feed import FeedHistory
from freshrank.core.experiments.figures import Comparison, Measured
from freshrank.core.experiments.records import Records, Totals
from freshrank.core.experiments.trials import TrialCounts
from freshrank.core.fingerprint import arm_digest
from freshrank.kernels.columns import Array
from freshrank.kernels.tables import Table, prefixed
from freshrank.schema.assignment import CONTROL_ARM, Assignment, buckets_of
from freshrank.schema.features import OWN_ONLY, Operation, Schedule


class Measuring:
    """The trainer's measurements. The tables here and the tally's `Records` are saved together."""

    def __init__(self, settings: Settings) -> None:
        weights = {"click": 1.0, "dislike": -1.0} | settings.objective
        self._kinds = [head.name for head in settings.heads]
        self._feed = FeedHistory(settings.heads, weights)
        self._trials = TrialCounts(settings.heads, weights)
        self._digests = {name: arm_digest(settings, name) for name in (CONTROL_ARM, *settings.arms)}
        self._followed: tuple[Records, Assignment] | None = None

    def tables(self) -> dict[str, Table]:
        return prefixed("feed", self._feed.tables()) | prefixed("tests", self._trials.tables())

    def follow(self, records: Records, split: Assignment, now_ms: int) -> None:
        """Call it after each load, and whenever the split may have changed."""
        if self._followed and self._followed[0] is records and self._followed[1] == split:
            return
        self._followed = records, split
        if begun := records.follow(split, self._digests, now_ms):
            self._trials.begin(*begun)

    def note(self, records: Records, facts: Array, schedule: Schedule, times: Array) -> None:
        """Count what a schedule teaches. `facts` has its rows' USER_STATS, as they were shown.

        No impression counts as later than the steps' `times`, whatever its sender's clock said.
        """
        operation = schedule.operation & ~OWN_ONLY
        if len(steps := np.flatnonzero(operation != Operation.PREDICT)):
            rows, is_correction = schedule.row[steps], operation[steps] == Operation.CORRECT
            users, shown_ms = facts["user"][rows], np.minimum(facts["ts"][rows], times.max())
            values = schedule.labels.take(steps, axis=0)
            self.add(records, Labels(users, shown_ms, is_correction, values))

    def add(self, records: Records, labels: Labels) -> None:
        self._feed.add(labels)
        if len(records.splits) == 1:
            self._total(records, CONTROL_ARM, labels.is_correction, labels.values)
            return
        buckets = buckets_of(labels.users)
        for name, rows in _by_arm(records.splits, labels.shown_ms, buckets):
            self._total(records, name, labels.is_correction[rows], labels.values.take(rows, axis=0))
        for trial in records.trials:
            self._trials.add(trial, labels, buckets)

    def figures(self, records: Records) -> Measured:
        tests = [
            Comparison(one.since_ms, one.until_ms, one.ended_by, self._trials.results(one))
            for one in reversed(records.trials)
        ]
        return Measured(self._feed.figures(), tests)

    def _total(self, records: Records, arm: str, is_correction: Array, values: Array) -> None:
        totals = records.totals.setdefault(arm, Totals())
        totals.impressions += len(values) - int(np.count_nonzero(is_correction))
        for kind, own in zip(self._kinds, values.T, strict=True):
            added = float(own.sum(dtype=np.float64, where=~np.isnan(own)))
            totals.feedback[kind] = totals.feedback.get(kind, 0.0) + added


def _by_arm(
    splits: list[Assignment], shown_ms: Array, buckets: Array
) -> Iterable[tuple[str, Array]]:
    """Each arm with the rows whose user it had when they were shown; an arm may come twice."""
    eras = np.searchsorted([split.since_ms for split in splits[1:]], shown_ms, side="right")
    for era in range(eras.min(), eras.max() + 1):
        rows = np.flatnonzero(eras == era)
        names, numbers = _owners(msgspec.msgpack.encode(splits[era]))
        owners = numbers[buckets[rows]]
        for number, name in enumerate(names):
            if len(own := rows[owners == number]):
                yield name, own


@lru_cache(maxsize=32)
def _owners(split: bytes) -> tuple[list[str], Array]:
    """Arms' names, and for each bucket the index of its arm."""
    owners = msgspec.msgpack.decode(split, type=Assignment).owners()
    names, numbers = np.unique(owners, return_inverse=True)
    return names.tolist(), numbers
