"""The whole feed's rates through event time, in rings of ever coarser bins, and their trend."""

from collections.abc import Mapping

import numpy as np

from freshrank.core.experiments.counts import Counts, Labels
from freshrank.core.experiments.figures import Feed, Series, Trend
from freshrank.core.experiments.intervals import Interval, Sample, paired
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.kernels.tables import BLANK, CHANGED, ArrayTable, Table
from freshrank.messages import DAY_MS
from freshrank.schema.heads import CLICK_HEAD, Heads

_MINUTE_MS, _HOUR_MS = 60_000, 3_600_000
_STEPS_MS = 1000, 5000, 20_000, _MINUTE_MS, 300_000, 1_200_000, _HOUR_MS, 6 * _HOUR_MS, DAY_MS
_CYCLES = (7 * DAY_MS, 6 * _HOUR_MS), (DAY_MS, _HOUR_MS)  # each with the step that holds two
_BINS, _GROUPS = 60, 32  # in a ring, and of users in a bin
_ROWS, _ON_TIME, _LATE = range(3)
_STRAYS = 0.001  # this share of impressions, with very old times, does not make the feed old
_LEAST_CHANGE, _STEADY_WITHIN = 0.02, 0.2


class FeedHistory:
    """Labels by the time at which their impression was shown, and by group of users."""

    def __init__(self, heads: Heads, weights: Mapping[str, float]) -> None:
        """The sign of a kind's weight says whether more of it is better."""
        self._heads, self._weights = heads, weights
        self._counts = Counts(heads, len(_STEPS_MS) * _BINS * _GROUPS, 3)
        self._newest = ArrayTable(1, np.int64, served=False)

    def tables(self) -> dict[str, Table]:
        return self._counts.tables() | {"newest": self._newest}

    def add(self, labels: Labels) -> None:
        before = int(self._newest.values[0])
        newest = max(before, int(labels.shown_ms.max()))
        _recycle(self._counts.values, self._counts.dirty, before, newest)
        self._newest.values[0], self._newest.dirty[0] = newest, CHANGED
        _add(self._counts.values, self._counts.dirty, newest, labels)

    def figures(self) -> Feed:
        numeric = [head.name for head in self._heads if head.numeric]
        shown = self._counts.values[CLICK_HEAD, :, _ROWS].reshape(len(_STEPS_MS), -1).sum(1)
        if not shown[-1]:
            return Feed(numeric=numeric)
        whole, lately = (
            _STEPS_MS[np.argmax(shown >= (1 - _STRAYS) * shown[_STEPS_MS.index(step)])]
            for step in (DAY_MS, _HOUR_MS)
        )
        steps = [whole, *(step for step in (_HOUR_MS, _MINUTE_MS) if step < whole)]
        history = [self._series(step) for step in steps]
        until_ms = int(self._newest.values[0])
        if cycles := self._cycles(until_ms - history[0].start_ms):
            (span_ms, recent, earlier), since_start = cycles, {}
        else:
            bins = _trimmed(self._ring(lately))
            half = (bins.shape[1] + 1) // 2
            span_ms, recent, before = half * lately, bins[:, -half:].sum(1), bins[:, :-half]
            earlier, first = before.sum(1), before[:, : max(half // 5, 1)].sum(1)
            since_start = self._trends(recent, first) if whole == lately else {}
        rates = {
            head.name: _sample(own).rate
            for head, own in zip(self._heads, recent, strict=True)
            if own[:, _ROWS].any()
        }
        trends = self._trends(recent, earlier)
        return Feed(until_ms, span_ms, rates, trends, since_start, history, numeric)

    def _trends(self, recent: Array, earlier: Array) -> dict[str, Trend]:
        return {
            kind: _trend(now, then, self._weights.get(kind, 0))
            for (kind, _), now, then in zip(self._heads, recent, earlier, strict=True)
        }

    def _ring(self, step: int) -> Array:
        """[heads, bins, groups, 3], the oldest bin first."""
        rings = self._counts.values.reshape(len(self._heads), len(_STEPS_MS), _BINS, _GROUPS, 3)
        order = (self._newest.values[0] // step + 1 + np.arange(_BINS)) % _BINS
        return np.asarray(rings[:, _STEPS_MS.index(step)].take(order, axis=1))

    def _cycles(self, age_ms: int) -> tuple[int, Array, Array] | None:
        """A week or a day once there are two, since users keep to both, with [heads, groups, 3]
        sums for the last one and for the one before."""
        for span_ms, step in _CYCLES:
            if age_ms >= 2 * span_ms + step:
                count = span_ms // step
                bins = self._ring(step)[:, -2 * count - 1 : -1]  # the newest is not yet whole
                if bins[CLICK_HEAD, : count // 2].any():  # or else the feed has had a long break
                    return span_ms, bins[:, count:].sum(1), bins[:, :count].sum(1)
        return None

    def _series(self, step: int) -> Series:
        sums = np.ones(_GROUPS) @ _trimmed(self._ring(step))
        start_ms = (int(self._newest.values[0]) // step + 1 - sums.shape[1]) * step
        shown = sums[CLICK_HEAD, :, _ROWS]
        if len(shown) > 1 and shown[-1] < shown[-2] / 2:  # it has only begun, and would jump about
            sums, shown = sums[:, :-1], shown[:-1]
        rates = {
            head.name: [
                float(f"{max(labels, 0) / rows:.4g}") if rows else None
                for rows, labels in np.transpose(_sample(own)).tolist()
            ]
            for head, own in zip(self._heads, sums, strict=True)
        }
        return Series(start_ms, step, shown.astype(int).tolist(), rates)


def _trimmed(bins: Array) -> Array:
    return bins[:, np.argmax(bins[CLICK_HEAD, :, :, _ROWS].any(1)) :]


def _sample(sums: Array) -> Sample:
    return Sample(sums[:, _ROWS], sums[:, _ON_TIME] + sums[:, _LATE])


def _trend(recent: Array, earlier: Array, weight: float) -> Trend:
    """It must hold both with the late labels and without them.

    The recent period still lacks some of its own, which would look like a fall. Without them, it
    would look like a rise when the trainer has begun to wait longer for feedback.
    """
    whole = paired(_sample(recent), _sample(earlier))
    on_time = paired(Sample(*recent.T[:_LATE]), Sample(*earlier.T[:_LATE]))
    if not whole or not on_time:
        return Trend()
    changes = [one.change for one in (whole, on_time) if one.change is not None]
    change, low = min(changes, key=abs, default=None), min(whole.low, on_time.low)
    high = None if whole.high is None or on_time.high is None else max(whole.high, on_time.high)
    sign = Interval(change, low, high).sign
    if sign and (change is None or abs(change) >= _LEAST_CHANGE):
        better = sign * weight > 0 if weight else None
        return Trend(
            change=change,
            low=low,
            high=high,
            better=better,
            verdict="rising" if sign > 0 else "falling",
        )
    if high is None or max(high, -low) > _STEADY_WITHIN:
        return Trend()
    return Trend(change=change, low=low, high=high, verdict="steady")


@loop
def _recycle(sums: Array, dirty: Array, before: int, newest: int) -> None:
    """Empty the bins that begin between these times."""
    for ring in range(len(_STEPS_MS)):
        step = _STEPS_MS[ring]
        for number in range(max(before // step, newest // step - _BINS) + 1, newest // step + 1):
            first = (ring * _BINS + number % _BINS) * _GROUPS
            for head in range(len(sums)):
                for cell in range(first, first + _GROUPS):
                    if dirty[head, cell] != BLANK and sums[head, cell].any():
                        sums[head, cell], dirty[head, cell] = 0, CHANGED


@loop
def _add(sums: Array, dirty: Array, newest: int, labels: Labels) -> None:
    for ring in range(len(_STEPS_MS)):
        step, begins, ends, first = _STEPS_MS[ring], 0, 0, 0
        oldest = (newest // step + 1 - _BINS) * step
        for row, shown_ms in enumerate(labels.shown_ms):
            if shown_ms < oldest:
                continue
            if not begins <= shown_ms < ends:  # dividing is slow, and most rows share a bin
                number = shown_ms // step
                begins, ends = number * step, (number + 1) * step
                first = (ring * _BINS + number % _BINS) * _GROUPS
            cell = first + (labels.users[row] >> 31 & _GROUPS - 1)
            for head in range(len(sums)):
                value = labels.values[row, head]
                if np.isnan(value):
                    continue
                if labels.is_correction[row]:
                    sums[head, cell, _LATE] += value
                else:
                    sums[head, cell, _ROWS] += 1
                    sums[head, cell, _ON_TIME] += value
                dirty[head, cell] = CHANGED
