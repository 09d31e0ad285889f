"""What a process copies from topics that it reads whole: the model, and the catalogue."""

import heapq
import logging
import time
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.fingerprint import Fingerprint, Part, differences, settings_for
from freshrank.kernels import tables
from freshrank.schema.decoding import BadRecordError, decode_item, received_ms
from freshrank.schema.features import Batch
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.topics.replica_arms import ArmsUpdate, ReplicaArms
from freshrank.streams.topics.versions import Version, VersionReader

_MANY_ROWS = 1 << 14
_log = logging.getLogger(__name__)


class Update(NamedTuple):
    """A version, with the bundle that is to take it."""

    version: Version
    bundle: ModelBundle
    has_ranker: bool  # otherwise the bundle takes all but the ranker
    arms: ArmsUpdate


class Replica:
    """A worker's copy of the published model, whatever settings that was made with.

    Only a custom ranker must be the local one, since no class is imported by a published name.
    Faced with another, a replica stays at its last version or, with none, has no ranker.
    """

    def __init__(self, settings: Settings) -> None:
        self.bundle = ModelBundle(settings, "cpu")  # is replaced when the fingerprint changes
        self.has_ranker = True
        self.outdates = 0  # of the version that is loaded
        self.stalls: list[str] = []
        self._settings = settings
        self._reader = VersionReader()
        self._published = self.bundle.fingerprint
        self._target: ModelBundle | None = self.bundle  # for the versions that have it
        self._arms = ReplicaArms(settings, self.bundle)
        self._untouched = _large_tables(self.bundle)
        self._is_serving = False

    def read(self, records: Iterable[ConsumerRecord]) -> None:
        for update in self.decode(records):
            self.load(update)

    def decode(self, records: Iterable[ConsumerRecord]) -> list[Update]:
        """The versions that these records complete. The model may be in use meanwhile."""
        updates = []
        for version in self._reader.read(records):
            if version.fingerprint != self._published:
                self._prepare_for(version.fingerprint)
            if self._target:
                self._touch_for(version.rows)
                arms = self._arms.prepare(version.lineup)
                updates.append(Update(version, self._target, not self.stalls, arms))
                self._is_serving = not self.stalls
        return updates

    def load(self, update: Update) -> None:
        version, self.bundle, self.has_ranker, arms = update
        wanted = self.bundle.served_tables()
        if self.has_ranker:
            self.bundle.version, self.outdates = version.number, version.outdates
        else:
            wanted = {name: table for name, table in wanted.items() if not Part.RANKER.owns(name)}
        tables.load(wanted, version.rows, whole=version.whole)
        arms.load(self.bundle, version.rows, whole=version.whole)

    def _touch_for(self, rows: tables.Snapshot) -> None:
        """A table gets its memory just before its first rows, and not while requests wait."""
        first = [name for name in self._untouched if len(rows.get(f"{name}.rows", ()))]
        tables.touch({name: self._untouched.pop(name) for name in first})

    def _prepare_for(self, published: Fingerprint) -> None:
        self._published, self.stalls = published, []
        self._target = ModelBundle(settings_for(published, self._settings), "cpu")
        self._untouched = _large_tables(self._target)
        own, self._arms = self._target.fingerprint, ReplicaArms(self._settings, self._target)
        if own["model"] == published["model"] and not differences(Part.RANKER, published, own):
            # A request must not wait while another model's kernels are compiled.
            self._target.model.predict(Batch.blank(1, published["history"]))
            _log.info("Serving the published %s model with the trainer's settings.", own["model"])
            return
        if self._is_serving:
            self._target, self._untouched = None, {}
        outcome = "keeps its last version" if self._is_serving else "makes no new lists"
        self.stalls = [
            f"A worker lacks the published ranker, {published['model']}, or has another edition "
            f"of it, so it {outcome}. Give it the trainer's `model` and code, or wait for the "
            "trainer's new model."
        ]
        _log.error("%s", self.stalls[0])


def _large_tables(bundle: ModelBundle) -> dict[str, tables.Table]:
    """Those of weights. Clearing their blank rows writes zeros over zeros, so they can be read
    meanwhile; the items' table would also note the rows as changed."""
    return {
        name: table
        for name, table in bundle.served_tables().items()
        if len(table.dirty) >= _MANY_ROWS and not Part.ITEMS.owns(name)
    }


def read_items(
    catalogue: Catalogue, records: Iterable[ConsumerRecord]
) -> list[tuple[ConsumerRecord, BadRecordError]]:
    """Update the catalogue, and return the records that it could not use."""
    partitions = [list(own) for _, own in groupby(records, attrgetter("partition"))]
    refused, now_ms = [], time.time_ns() // 1_000_000
    # Kafka's timestamps tell which items are new, across partitions; offsets decide the rest.
    for record in heapq.merge(*partitions, key=attrgetter("timestamp")):
        try:
            update = decode_item(record.key, record.value, catalogue.declared)
            catalogue.update(update, received_ms(record.timestamp, now_ms))
        except BadRecordError as reason:
            refused.append((record, reason))
    return refused
