"""Which changed rows of a ranker are worth sending to the workers.

An impression changes about 90 rows, and most are of rare crosses whose weights hardly move. A stale
weight costs the square of its error each time that it is used, so a row goes once that product has
grown large. The error is measured against what was last sent, so small changes add up.
"""

import re
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import cache

import numpy as np

from freshrank.kernels.columns import Array, as_bytes, distinct
from freshrank.kernels.slices import in_slices
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.features.counters import GROUP_MASK, WAYS
from freshrank.models.features.crosses import GROUPS, LASTING
from freshrank.models.features.quantiles import QUANTILES
from freshrank.models.linear.bayesian_lr import DRIFT_S, PRECISION
from freshrank.models.linear.ftrl import N, Z

# Given the trainer's rows and the workers', how stale each is. From 1 on, it is worth sending.
Staleness = Callable[[Array, Array], Array]

# Any step of a network changes all of it, so its tables go whole or not at all.
_NETWORK = re.compile(r"\b(model|unirec)\.(network|whitening)\.")
_SLOW = re.compile(r"^ledger\.|\bmodel\.priors\b|^unirec\.")
_NETWORK_BITS = 12  # one more than half precision has
ROW_BITS = 8

# What a row may cost before it is sent, and the uses that even a new row counts as having.
_SUMS_COST, _SUMS_USES = 0.003, 3.0
_COUNTER_COST, _COUNTER_USES = 0.003, 0.5
_FACTOR_COST, _FACTOR_USES, _ATTRIBUTE_USES = 0.3, 1.0, 300.0
_COMPANY_COST, _EMBEDDING_COST = 0.03, 0.0002
_UNSENT_COUNT, _UNSENT_SHARE = 8.0, 0.5  # by which a count may grow
_MISPLACED_NUMBERS = 500  # that the workers would have put in another quantile


class Detail(IntEnum):
    """How much of what has changed a version carries."""

    INTERIM = 0  # the stale rows, rounded, of the tables that change fast
    COMPLETE = 1  # of all tables but the networks'
    WITH_NETWORKS = 2
    EXACT = 3  # every changed row, as it is

    def leaves_out(self, table: str) -> bool:
        if _NETWORK.search(table):
            return self < Detail.WITH_NETWORKS
        return self == Detail.INTERIM and bool(_SLOW.search(table))

    def values_of(self, name: str, table: Table, rows: Array, bits: int | None) -> Array:
        """The bytes that go for those rows. Unless it is exact, floats keep so many `bits`."""
        values = table.read(rows)
        if ".network.weights" in name and values.dtype == np.float32:
            bits = _NETWORK_BITS
        return as_bytes(rounded(values, bits) if bits and self < Detail.EXACT else values)


def staleness_of(name: str, ranker: Mapping[str, Table]) -> Staleness | None:
    """The rule for one of a ranker's tables, or None if all of its changes must be sent."""
    if not (found := re.fullmatch(r"(.*?model\.(?:lift\.)?)(.+?)(\.(?:p|mean)_.+)?", name)):
        return None
    before, stem, kind = found.groups("")
    if stem == "counters":
        return _of_counters(ranker[f"{before}priors{kind}"])
    if stem == "wide":
        rates = ranker[f"{before}wide_rates"]
        return None if rates.dirty[0] >= CHANGED else _of_sums(rates)  # new rates rescale every sum
    return _PLAIN_RULES.get(stem)


def stale_rows(rule: Staleness, table: Table, copy: Table, changed: Array) -> Array:
    """Those of the changed rows that are worth sending, given the workers' `copy` of the table."""
    found = [changed[:0]]
    for rows in in_slices(table, changed):
        own = table.read(rows)
        with np.errstate(all="ignore"):  # a row that is not finite counts as stale
            is_stale = ~(rule(own, copy.read(rows)) < 1)
        found.append(rows[is_stale])
        if "check" in (own.dtype.names or ()):
            found.append(_former_slots(found[-1], own["check"][is_stale], copy))
    return distinct(np.concatenate(found))


def _former_slots(rows: Array, checks: Array, copy: Table) -> Array:
    """A feature that was evicted may return to another slot of its bucket. If the workers still
    have it in the old one, they might go on reading that."""
    buckets = rows[:, None] // WAYS * WAYS + np.arange(WAYS)
    theirs = copy.read(buckets.ravel())["check"].reshape(buckets.shape)
    former: Array = buckets[theirs | GROUP_MASK == checks[:, None] | GROUP_MASK]
    return former


def rounded(values: Array, bits: int) -> Array:
    """In place, each float32 keeps so many significant bits. The zeros after them pack well."""
    if len(values):
        is_float, unit = _float_words(values.dtype), 1 << 24 - bits
        words = as_bytes(values).view(np.uint32).reshape(-1, len(is_float))
        words += is_float * np.uint32(unit // 2)
        words &= ~(is_float * np.uint32(unit - 1))
    return values


@cache
def _float_words(dtype: np.dtype) -> Array:
    if not dtype.names:
        return np.full(dtype.itemsize // 4, dtype.base == np.float32)
    return np.concatenate([_float_words(dtype[name]) for name in dtype.names])


def _of_sums(rates: Table) -> Staleness:
    alpha, beta, *_ = rates.read(np.arange(1))[0].tolist()

    def staleness(own: Array, served: Array) -> Array:
        now, then = (one[..., Z] / (beta + np.sqrt(one[..., N])) for one in (own, served))
        cost = _total((now - then) ** 2 * (own[..., N] + _SUMS_USES))
        return cost * float(alpha**2 / _SUMS_COST)

    return staleness


def _of_counters(priors: Table) -> Staleness:
    by_group = priors.read(np.arange(1))[0, :, :, PRECISION].astype(np.float32)

    def staleness(own: Array, served: Array) -> Array:
        group, is_same = (own["check"] & GROUP_MASK) % GROUPS, own["check"] == served["check"]
        prior, age_s = by_group.take(group, axis=0), own["at_s"] - served["at_s"].astype(np.int64)
        kept = np.exp(-age_s.clip(min=0) / DRIFT_S.take(group)).astype(np.float32) * is_same
        now, then = (one["weighted_mean"] / (prior + one["precision"]) for one in (own, served))
        cost = _total((now - then * kept[:, None]) ** 2 * (own["precision"] + _COUNTER_USES))
        seen = served["seen"] * is_same  # which a network reads, of the lasting groups
        growth = (own["seen"] - seen) / (_UNSENT_COUNT + _UNSENT_SHARE * seen) * (group < LASTING)
        stale: Array = np.maximum(cost / _COUNTER_COST, growth)
        return stale

    return staleness


def _of_factors(own: Array, served: Array) -> Array:
    """An attribute's row has no labels and no age. Any other's age counts from its arrival."""
    moved = np.maximum(*(_total((own[part] - served[part]) ** 2) for part in ("own", "vector")))
    uses = np.where(own["labels"] > 0, own["labels"] + _FACTOR_USES, _ATTRIBUTE_USES)
    is_other = (own["key"] != served["key"]) & ((own["since_s"] > 0) | (served["key"] != 0))
    stale: Array = moved * uses / _FACTOR_COST + is_other
    return stale


def _of_company(own: Array, served: Array) -> Array:
    moved = sum(_total((own[part] - served[part]) ** 2) for part in ("averages", "second_hand"))
    stale: Array = moved / _COMPANY_COST + (own["key"] != served["key"])
    return stale


def _of_embeddings(own: Array, served: Array) -> Array:
    return _total((own - served) ** 2) / _EMBEDDING_COST


def _of_quantiles(own: Array, served: Array) -> Array:
    """A field that keeps rising outruns its sample soon, and a common value may cross an edge."""
    misplaced = np.fromiter(map(_share_misplaced, own, served), float) / _MISPLACED_NUMBERS
    growth = 1 / np.maximum(_UNSENT_SHARE * served["seen"], 1)
    stale: Array = abs(own["seen"] - served["seen"]) * np.maximum(misplaced, growth)
    return stale


def _share_misplaced(own: Array, served: Array) -> float:
    """Of the numbers in the trainer's sample of one field."""
    samples = [field["sample"][: field["seen"]] for field in (own, served)]
    now, then = (one.searchsorted(samples[0]) * QUANTILES // (len(one) + 1) for one in samples)
    return float(np.count_nonzero(now != then) / max(len(now), 1))


def _total(values: Array) -> Array:
    """Of each row. Numpy's `sum` is slow along a short axis."""
    total: Array = np.einsum("ij->i", values)
    return total


_PLAIN_RULES: dict[str, Staleness] = {
    "factors.rows": _of_factors,
    "company": _of_company,
    "embeddings.vectors": _of_embeddings,
    "quantiles": _of_quantiles,
}
