"""Each test's counts by bucket of users, and the results that they give."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from xxhash import xxh3_64

from freshrank.core.experiments import intervals
from freshrank.core.experiments.counts import Counts, Labels
from freshrank.core.experiments.figures import Difference, Result
from freshrank.core.experiments.records import MAX_TESTS, Trial
from freshrank.kernels.columns import Array
from freshrank.kernels.tables import BLANK, CHANGED, ArrayTable, Table
from freshrank.schema.assignment import BUCKETS, CONTROL_ARM
from freshrank.schema.heads import CLICK_HEAD, Heads

ALPHA = 0.05  # for all of a test's arms and kinds together
_MISMATCH_ALPHA = 0.001
_HEAVIEST = 0.99  # no bucket weighs more than this quantile, so that a robot decides nothing

# Each user sets one of their bucket's 64 bits. The chances fall off, so the bits never run out.
_BITS_PER_E = 4
_CHANCES = -np.diff(np.append(np.exp(-np.arange(64) / _BITS_PER_E), 0))
_USERS = np.append(0, np.geomspace(1e-3, 1e6, 500))  # in a bucket
_BITS = -np.expm1(-np.outer(_USERS, _CHANCES)).sum(1)  # that so many set, on average


class TrialCounts:
    """For each test that is kept: by bucket, the impressions, their labels and the users seen."""

    def __init__(self, heads: Heads, weights: Mapping[str, float]) -> None:
        """The sign of a kind's weight says whether more of it is better."""
        self._heads, self._weights = heads, weights
        self._counts = Counts(heads, MAX_TESTS * BUCKETS, 2)
        self._seen = ArrayTable(MAX_TESTS * BUCKETS, np.uint64, served=False)
        self._results: dict[int, tuple[int, dict[str, Result]]] = {}  # by slot, with a checksum

    def tables(self) -> dict[str, Table]:
        return self._counts.tables() | {"seen": self._seen}

    def begin(self, trial: Trial, going_on: Trial | None) -> None:
        own, source = _cells(trial), _cells(going_on) if going_on else None
        by_kind = zip(self._counts.values, self._counts.dirty, strict=True)
        for values, dirty in [*by_kind, (self._seen.values, self._seen.dirty)]:
            is_written = dirty[own] | dirty[source or own] != BLANK
            values[own], dirty[own][is_written] = values[source] if source else 0, CHANGED

    def add(self, trial: Trial, labels: Labels, buckets: Array) -> None:
        is_within = labels.shown_ms >= trial.since_ms
        if trial.until_ms is not None:
            is_within &= labels.shown_ms < trial.until_ms
        if not len(rows := np.flatnonzero(is_within)):
            return
        cells, is_new = trial.slot * BUCKETS + buckets[rows], ~labels.is_correction[rows]
        for sums, values in zip(self._counts.values, labels.values[rows].T, strict=True):
            is_known = ~np.isnan(values)
            np.add.at(sums[:, 0], cells, (is_known & is_new).astype(float))
            np.add.at(sums[:, 1], cells, np.where(is_known, values, 0).astype(float))
        self._counts.dirty[:, cells] = CHANGED

        luck = ((labels.users[rows] & 0x7FFFFFFF) + 1) / 2**31  # the bits that choose no bucket
        bits = np.uint64(1) << np.minimum(-_BITS_PER_E * np.log(luck), 63).astype(np.uint64)
        unseen = np.flatnonzero(self._seen.values[cells] & bits == 0)
        np.bitwise_or.at(self._seen.values, cells[unseen], bits[unseen])
        self._seen.dirty[cells[unseen]] = CHANGED

    def results(self, trial: Trial) -> dict[str, Result]:
        """A finished test's counts soon stand still, so its results are not worked out again."""
        checksum = xxh3_64(repr(trial).encode())
        for sums in self._counts.values[:, _cells(trial)]:
            checksum.update(sums.data)
        if self._results.get(trial.slot, (None,))[0] != checksum.intdigest():
            self._results[trial.slot] = checksum.intdigest(), self._work_out(trial)
        return self._results[trial.slot][1]

    def _work_out(self, trial: Trial) -> dict[str, Result]:
        buckets = {
            name: np.concatenate([np.arange(*span) for span in spans])
            for name, spans in trial.buckets.items()
        }
        sums = self._counts.values[:, _cells(trial)]
        shown = sums[CLICK_HEAD, :, 0]
        taking_part = shown[np.concatenate(list(buckets.values()))]
        if len(active := taking_part[taking_part > 0]):
            most = np.quantile(active, _HEAVIEST, method="lower")
            sums = sums * (most / np.maximum(shown, most))[:, None]
        bits = np.column_stack(
            [np.ones(BUCKETS), np.bitwise_count(self._seen.values[_cells(trial)])]
        )

        kinds, results = [head.name for head in self._heads], {}
        control, alpha = buckets.get(CONTROL_ARM), ALPHA / (trial.rivals * len(kinds))
        for name, own in buckets.items():
            samples = dict(zip(kinds, sums.take(own, axis=1), strict=True))
            differences, mismatch = {}, False
            if name != CONTROL_ARM and control is not None:
                gap = intervals.sequential(bits[own], bits[control], _MISMATCH_ALPHA / trial.rivals)
                mismatch = bool(gap and gap.sign)
                for kind, others in zip(kinds, sums.take(control, axis=1), strict=True):
                    found = intervals.sequential(samples[kind], others, alpha)
                    differences[kind] = self._difference(kind, found, mismatch)
            users = round(len(own) * float(np.interp(bits[own, 1].mean(), _BITS, _USERS)))
            rates = {
                kind: intervals.rate_of(sample)
                for kind, sample in samples.items()
                if sample[:, 0].any()
            }
            impressions = int(shown[own].sum())
            results[name] = Result(
                len(own) / BUCKETS,
                min(users, impressions),
                impressions,
                rates,
                differences,
                mismatch,
            )
        return results

    def _difference(
        self, kind: str, found: intervals.Interval | None, mismatch: bool
    ) -> Difference:
        if mismatch or not found:
            return Difference(verdict="mismatch" if mismatch else "too early")
        verdicts: list[Literal["unclear", "higher", "lower"]] = ["unclear", "higher", "lower"]
        gain = found.sign * self._weights.get(kind, 0)
        better = gain > 0 if gain else None
        return Difference(**found._asdict(), better=better, verdict=verdicts[found.sign])


def _cells(trial: Trial) -> slice:
    return slice(trial.slot * BUCKETS, (trial.slot + 1) * BUCKETS)
