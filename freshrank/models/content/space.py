"""Learns, without labels, how one attribute's vectors lie: their mean, spread and main directions.

Real embeddings share a large mean, come in any scale, and vary mostly along a few directions. A
linear model that learns weight by weight needs all three taken out. The main directions are the
*topics*: few enough for each user to have a weight on each. They follow a damped orthogonal
iteration, so that they turn slowly, and the weights that were learned on them stay true.
"""

import logging
import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.schema.content import MAX_WIDTH, random_signs

TOPICS = 32
_SAMPLE = 2048  # distinct vectors, the latest
_GROWTH, _LONGEST_WAIT = 1.25, 4096  # between two fits, in new vectors
_SETTLED = 1024  # new vectors, from which a fit only nudges the last one
_LEAST_RATE = 0.02
_FARTHEST = 3.0  # times the usual distance from the mean; a vector beyond it is pulled in
_LEAST_SHARE = 0.003  # of the topics' variance, for one to be worth its features
_MAJORITY = 1000  # more rows of another length than of the space's own, before it takes that

_FIT = np.dtype(
    [
        ("mean", "<f4", (MAX_WIDTH,)),
        ("scale", "<f4", (MAX_WIDTH,)),  # brings a centred vector to a length of about 1
        ("basis", "<f4", (MAX_WIDTH, TOPICS)),  # orthonormal columns
        ("topic_scale", "<f4", (TOPICS,)),
        ("shrink", "<f4", (TOPICS,)),  # how much of each direction whitening takes out
        ("white_scale", "<f4"),
        ("dot_scale", "<f4"),
    ]
)
_PROGRESS = np.dtype([(name, "<i8") for name in ("length", "others", "new", "fitted", "era")])
_SAMPLED = np.dtype([("key", "<i8"), ("vector", "<f4", (MAX_WIDTH,))])

_log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """Some vectors as the models read them. A row is all zeros if nothing can be said of it."""

    white: Array  # [rows, width]: about uncorrelated, and about 1 long
    topics: Array  # [rows, TOPICS]: about 1 long
    centred: Array  # [rows, width]: the dot product of two such has a spread of about 1
    era: Array  # [rows]: the key of the vector that began the space


class Space:
    """The space of one attribute's vectors. They have one length; any other counts as missing."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned = name, False
        self._fit = ArrayTable(1, _FIT, trained=True)
        self._progress = ArrayTable(1, _PROGRESS, trained=True)
        self._sample = ArrayTable(_SAMPLE, _SAMPLED, served=False, trained=True)

    def walk(self, vectors: Array, lengths: Array, keys: Array) -> Encoded:
        """Encode [rows, width] float32 in order, and learn from each whose key, its hash, is not 0.

        A row's result depends only on the rows before it, however they were cut into calls.
        """
        topics = np.zeros((len(vectors), TOPICS), np.float32)
        out = Encoded(np.zeros_like(vectors), topics, np.zeros_like(vectors), np.zeros_like(keys))
        start = 0
        while start < len(vectors):
            length = int(self._progress.values["length"][0])
            stop, is_due = self._take(vectors, lengths, keys, start)
            if length:
                self._encode(vectors, start + np.flatnonzero(lengths[start:stop] == length), out)
            if is_due and lengths[stop - 1] != length:
                self._begin(lengths[stop - 1], keys[stop - 1])
            elif is_due:
                self._refit()
            start = stop
        return out

    def tables(self) -> dict[str, Table]:
        return {"fit": self._fit, "progress": self._progress, "sample": self._sample}

    @property
    def _width(self) -> int:
        return min(int(self._progress.values["length"][0]), MAX_WIDTH)

    def _take(self, vectors: Array, lengths: Array, keys: Array, start: int) -> tuple[int, bool]:
        """Sample rows until the space is due to change. Return the next row, and whether it is."""
        rows = start + np.flatnonzero(keys[start:])
        if not len(rows):
            return len(vectors), False
        length, others, new, fitted, era = self._progress.values[0].tolist()
        held, width = self._sample.values["key"], self._width
        due, is_due = max(min(int(fitted * _GROWTH), fitted + _LONGEST_WAIT), fitted + 2), False
        for row in rows:
            if lengths[row] != length:
                others += 1
                if length and not self._has_warned:
                    self._warn(length, lengths[row])
                is_due = others > min(new, _MAJORITY)
            else:
                others, slot = max(others - 1, 0), keys[row] % _SAMPLE
                if held[slot] != keys[row]:
                    held[slot], self._sample.dirty[slot], new = keys[row], CHANGED, new + 1
                    self._sample.values["vector"][slot, :width] = vectors[row, :width]
                    is_due = new >= due
            if is_due:
                break
        self._progress.values[0] = length, others, new, fitted, era
        self._progress.dirty[0] = CHANGED
        return (int(row) + 1 if is_due else len(vectors)), is_due

    def _warn(self, length: int, other: int) -> None:
        self._has_warned = True
        _log.warning(
            "%s has %d numbers in some rows and %d in others. The rarer ones count as missing; "
            "send them again with the same length.",
            *(self._name, length, other),
        )

    def _begin(self, length: int, era: int) -> None:
        for table in (self._fit, self._sample):
            rows = np.flatnonzero(table.dirty)
            table.clear(rows)
            table.dirty[rows] = CHANGED
        self._progress.values[0] = length, 0, 0, 0, era

    def _encode(self, vectors: Array, rows: Array, out: Encoded) -> None:
        if not len(rows):
            return
        fit, width = self._fit.values[0], self._width
        centred, scale = vectors[rows, :width] - fit["mean"][:width], fit["scale"][:width]
        with np.errstate(over="ignore"):
            scaled = (centred * scale).clip(-1e9, 1e9)
        scaled = _pulled_in(scaled, 1.0)
        along = scaled @ fit["basis"][:width]
        out.era[rows] = self._progress.values["era"][0]
        out.topics[rows] = along * fit["topic_scale"]
        scaled_back = scaled / np.where(scale, scale, 1)
        out.centred[rows, :width] = scaled_back * fit["dot_scale"]
        scaled -= (along * fit["shrink"]) @ fit["basis"][:width].T
        out.white[rows, :width] = scaled * fit["white_scale"]

    def _refit(self) -> None:
        fit, progress, width = self._fit.values[0], self._progress.values[0], self._width
        new, fitted = int(progress["new"]), int(progress["fitted"])
        progress["fitted"], rows = new, np.flatnonzero(self._sample.values["key"])
        sample = self._sample.values["vector"][rows, :width].astype(np.float64)
        # By medians, so that one absurd vector moves nothing.
        centre = np.median(sample[:: len(sample) // 32 + 1], axis=0)
        sample -= centre
        if not (usual := float(np.median(np.linalg.norm(sample, axis=1)))) > 1e-25:
            return
        sample = _pulled_in(sample, usual)
        mean = sample.mean(0)
        sample -= mean
        variance = np.square(sample).mean(0)
        # Halfway to a variance of 1: a rogue number is tamed, and a dead one is not blown up.
        scale = 1 / np.sqrt(variance + variance.mean())
        scale /= math.sqrt(variance @ np.square(scale))

        is_settled = new > _SETTLED and fit["white_scale"] > 0
        rate = max(1 - fitted / new, _LEAST_RATE) if is_settled else 1.0
        for name, value in (("mean", centre + mean), ("scale", scale)):
            fit[name][:width] = (1 - rate) * fit[name][:width] + rate * value
        scaled = (sample * scale).astype(np.float32)
        basis = fit["basis"][:width, : min(width, TOPICS)]
        if not basis.any():
            basis[:] = np.linalg.qr(random_signs(basis.size).reshape(basis.shape)).Q
        for _ in range(1 if is_settled else 3):
            pulled = scaled.T @ (scaled @ basis)
            pulled /= np.linalg.norm(pulled, axis=0) + 1e-6
            turned, triangle = np.linalg.qr((1.001 - rate) * basis + rate * pulled)
            basis[:] = turned * np.where(triangle.diagonal() < 0, -1, 1)
        self._weigh(np.square(scaled @ basis).mean(0, np.float64), len(sample), variance.sum())
        self._fit.dirty[0] = CHANGED

    def _weigh(self, variances: Array, count: int, total: float) -> None:
        """Set the scales, given the variance along each topic of `count` vectors of length 1."""
        fit, width, topics = self._fit.values[0], self._width, len(variances)
        rest = max(1 - variances.sum(), 0.01)
        noise = rest / max(width - topics, 1)
        # Noise alone makes directions this strong in a sample (Marchenko and Pastur, 1967).
        edge = noise * (1 + math.sqrt(width / count)) ** 2
        real = 1 - edge / np.maximum(variances, edge)
        kept = (real + 0.02) * (variances > 1e-9)
        kept *= kept * variances > _LEAST_SHARE * (kept @ variances)
        fit["topic_scale"][:topics] = np.sqrt(kept / max(kept @ variances, 1e-9))
        left = np.minimum(edge / np.maximum(variances, edge), 1)
        fit["shrink"][:topics] = 1 - np.sqrt(left)
        fit["white_scale"] = 1 / math.sqrt(left @ variances + rest)
        spread = math.sqrt(np.square(variances).sum() + noise * rest)
        fit["dot_scale"] = 1 / math.sqrt(total * spread)


def _pulled_in(vectors: Array, usual: float) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors *= (_FARTHEST * usual / np.maximum(lengths, _FARTHEST * usual))[:, None]
    return vectors
