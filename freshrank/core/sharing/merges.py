"""The ways to merge a row that several trainers have changed since they last agreed.

A row that only one has changed is simply copied. Otherwise their rows are taken in turn, and a
function here rewrites each `new` one to hold the earlier ones' changes too.
"""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.models.linear.bayesian_lr import PRECISION
from freshrank.models.linear.ftrl import N


class Clash(NamedTuple):
    """Rows of one table that an earlier trainer has changed too."""

    new: Array  # this trainer's
    merged: Array  # the earlier trainers'
    base: Array  # as all last agreed
    earlier: Array  # [rows] how many those are

    def __getattr__(self, field: str) -> "Clash":
        """One field of a table of records."""
        return Clash(self.new[field], self.merged[field], self.base[field], self.earlier)


def added(rows: Clash) -> None:
    """The sum of the changes: for counts, and for sums of gradients or of evidence."""
    rows.new[...] += rows.merged - rows.base


def averaged(rows: Clash) -> None:
    """For an estimate that each trainer moves all the way, so that a sum would overshoot."""
    rows.new[...] = rows.merged + (rows.new - rows.merged) / _by_row(rows.earlier + 1, rows.new)


def stepped(rows: Clash) -> None:
    """The sum of k trainers' changes over the root of k: for Adam's steps, whose length does not
    shrink with the gradient. A minibatch k times as large steps that far too."""
    before, count = (_by_row(rows.earlier + more, rows.new) ** 0.5 for more in (0, 1))
    rows.new[...] = rows.base + (before * (rows.merged - rows.base) + rows.new - rows.base) / count


def tuned(priors: Clash) -> None:
    """A prior's precision steps by factors, so its logarithm is merged. A sum of the changes
    themselves can fall below 0, and then no prediction is finite again."""
    new, merged, base = (np.log(one[..., PRECISION]) for one in priors[:-1])
    stepped(priors)
    stepped(Clash(new, merged, base, priors.earlier))
    priors.new[..., PRECISION] = np.exp(new)


def accumulated(sums: Clash) -> None:
    """FTRL's sums add up. Where `n` was above `max_n`, each trainer has lowered it all the way, and
    a sum of that can fall below 0. Those rows are averaged."""
    lowered = np.flatnonzero((sums.new[..., N] < sums.base[..., N]).any(1))
    means = Clash(*(column[lowered] for column in sums))
    added(sums)
    if len(lowered):
        averaged(means)
        sums.new[lowered] = means.new


def greatest(rows: Clash) -> None:
    np.maximum(rows.new, rows.merged, out=rows.new)


def counted(rows: Clash) -> None:
    """A feature's counts and its Gaussian weight add up, if the slot is still that feature's.

    A weight that has drifted meanwhile has lost some of its past in each trainer, and a sum would
    take that away several times. It keeps the evidence of the one that has seen most.
    """
    _count(rows.new, rows.merged, rows.base)


@loop
def _count(news: Array, mergeds: Array, bases: Array) -> None:
    for row, new in enumerate(news):
        merged, base = mergeds[row], bases[row]
        is_kept = base.check == new.check
        if merged.check != new.check or (is_kept and max(new.at_s, merged.at_s) > base.at_s):
            if merged.seen > new.seen:
                news[row] = merged
            continue
        # An eviction ages a whole bucket, perhaps in each trainer, so a sum may fall below 0.
        new.seen = max(new.seen + merged.seen - is_kept * base.seen, 0)
        new.at_s = max(new.at_s, merged.at_s)
        for head in range(len(new.hits)):
            hits = new.hits[head] + merged.hits[head] - is_kept * base.hits[head]
            added = merged.precision[head] - is_kept * base.precision[head]
            new.hits[head] = min(max(hits, 0), new.seen)
            new.precision[head] = max(new.precision[head] + added, 0)
            new.weighted_mean[head] += (
                merged.weighted_mean[head] - is_kept * base.weighted_mean[head]
            )


def fitted(rows: Clash, chains: Clash) -> None:
    """A vector of the factorisation is fitted to the same labels by all, but for the newest. The
    counts of its labels add up. Of two keys that took one row, the later stays."""
    is_same = rows.new["key"] == rows.merged["key"]
    was_there = is_same & (rows.base["key"] == rows.new["key"])
    for counts in (rows.labels, chains.fresh):
        counts.new[...] += counts.merged * is_same - counts.base * was_there
    np.maximum(chains.latest.new, chains.latest.merged * is_same, out=chains.latest.new)
    for vectors in (rows.vector, rows.own):
        averaged(vectors._replace(earlier=rows.earlier * is_same))


def totalled(totals: Clash) -> None:
    """The factorisation's totals."""
    added(totals.labels)
    greatest(totals.now_s)
    for estimate in (totals.log_scale, totals.scale_precision, totals.offsets, totals.precisions):
        averaged(estimate)


def _by_row(numbers: Array, like: Array) -> Array:
    return numbers.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))
