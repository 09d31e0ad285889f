"""Each test's counts by bucket of users, and the results that they give."""

from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64

from freshrank.core.experiments.counts import Counts, Labels
from freshrank.core.experiments.figures import Difference, Result, Verdict
from freshrank.core.experiments.intervals import Interval, Sample, sequential
from freshrank.core.experiments.records import MAX_TESTS, Trial
from freshrank.kernels.columns import Array
from freshrank.kernels.tables import BLANK, CHANGED, ArrayTable, Table
from freshrank.schema.assignment import BUCKETS, CONTROL_ARM
from freshrank.schema.heads import CLICK_HEAD, Heads

ALPHA = 0.05  # for all of a test's arms and kinds together
_MISMATCH_ALPHA = 0.001
_VERDICTS: dict[int, Verdict] = {-1: "lower", 0: "unclear", 1: "higher"}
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
        sums, seen = self._counts.values[:, _cells(trial)], self._seen.values[_cells(trial)]
        shown = sums[CLICK_HEAD, :, 0]
        weights = _weights(shown, np.concatenate(list(buckets.values())))
        samples = {
            name: {
                head.name: Sample(*(column[own] * weights[own] for column in of_kind.T))
                for head, of_kind in zip(self._heads, sums, strict=True)
            }
            for name, own in buckets.items()
        }
        bits = {
            name: Sample(np.ones(len(own)), np.bitwise_count(seen[own]).astype(float))
            for name, own in buckets.items()
        }
        results, alpha = {}, ALPHA / (trial.rivals * len(self._heads))
        for name, own in buckets.items():
            differences, mismatch = {}, False
            if name != CONTROL_ARM and CONTROL_ARM in buckets:
                gap = sequential(bits[name], bits[CONTROL_ARM], _MISMATCH_ALPHA / trial.rivals)
                mismatch = bool(gap and gap.sign)
                for kind, sample in samples[name].items():
                    found = sequential(sample, samples[CONTROL_ARM][kind], alpha)
                    differences[kind] = _difference(found, self._weights.get(kind, 0), mismatch)
            impressions = int(shown[own].sum())
            users = min(round(len(own) * np.interp(bits[name].rate, _BITS, _USERS)), impressions)
            rates = {kind: one.rate for kind, one in samples[name].items() if one.rows.any()}
            results[name] = Result(
                len(own) / BUCKETS, users, impressions, rates, differences, mismatch
            )
        return results


def _weights(shown: Array, taking_part: Array) -> Array:
    """For each bucket: 1, or less for the very heaviest. All arms have the same limit."""
    if not len(active := taking_part[shown[taking_part] > 0]):
        return np.ones(len(shown))
    most = np.quantile(shown[active], _HEAVIEST, method="lower")
    return np.asarray(most / np.maximum(shown, most))


def _difference(found: Interval | None, weight: float, mismatch: bool) -> Difference:
    if mismatch or not found:
        return Difference(verdict="mismatch" if mismatch else "too early")
    better = found.sign * weight > 0 if found.sign and weight else None
    return Difference(**found._asdict(), better=better, verdict=_VERDICTS[found.sign])


def _cells(trial: Trial) -> slice:
    return slice(trial.slot * BUCKETS, (trial.slot + 1) * BUCKETS)
