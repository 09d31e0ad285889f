"""Drives `Measuring` with made-up labels. Times are in seconds."""

import msgspec
import numpy as np

from freshrank.config import load_settings
from freshrank.core.experiments.counts import Labels
from freshrank.core.experiments.measuring import Measuring
from freshrank.core.experiments.records import Records
from freshrank.kernels import tables
from freshrank.schema.assignment import Assignment, buckets_of

USERS = np.random.default_rng(0).integers(1 << 63, size=4000)
HOUR, DAY = 3600, 86_400


class Meter:
    def __init__(self, **settings):
        self.settings, self.random = load_settings(**settings), np.random.default_rng(1)
        self.measuring, self.records, self.now = Measuring(self.settings), Records(), Assignment()

    def split(self, at, promoted=None, **shares):
        now = self.now.with_shares(shares) if shares else self.now
        serving = list(shares) or now.serving
        self.now = Assignment(now.reserved, serving, promoted=promoted, since_ms=1000 * at)
        self.measuring.follow(self.records, self.now, 1000 * at)

    def of(self, arm, users=USERS):
        return self.now.owners()[buckets_of(users)] == arm

    def show(self, at, *chances, users=USERS, late=False):
        """One impression for each user, with a chance for each kind; NaN is unknown."""
        values = np.zeros((len(users), len(self.settings.heads)), np.float32)
        for column, chance in enumerate(chances):
            drawn = self.random.random(len(users)) < np.abs(chance)
            values[:, column] = np.sign(1.0 * chance) * drawn
        times = np.broadcast_to(np.multiply(at, 1000), len(users)).astype(np.int64)
        labels = Labels(users, times, np.full(len(users), late), values)
        self.measuring.add(self.records, labels)

    def restarted(self, at, **settings):
        other = Meter(**settings)
        tables.load(other.measuring.tables(), tables.snapshot(self.measuring.tables()), whole=True)
        other.records = msgspec.json.decode(msgspec.json.encode(self.records), type=Records)
        other.now = self.now
        other.measuring.follow(other.records, self.now, 1000 * at)
        return other

    @property
    def tests(self):
        return self.measuring.figures(self.records).tests

    @property
    def feed(self):
        return self.measuring.figures(self.records).feed
