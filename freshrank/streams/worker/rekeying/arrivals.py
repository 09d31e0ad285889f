"""Reads the copies for one partition's users, which all partitions write in no common order."""

import time
from collections.abc import Mapping

import numpy as np
from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.core.joining.merge import Merge
from freshrank.schema.event_batches import Decoded
from freshrank.schema.events import NEVER, PROFILE, Events
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Copying, is_recent, now_ms
from freshrank.streams.worker.offsets import COPY, is_copy, worker_inputs
from freshrank.streams.worker.rekeying.copies import unpack
from freshrank.streams.worker.rekeying.frontiers import Frontiers, Promise
from freshrank.streams.worker.rekeying.lanes import Lane

_TRANSIT_S = 0.3  # that a live event may take from its input to the copies


class Arrivals:
    """Puts one partition's copies into its merge, and holds the clock for those still to come.

    That ties it to the other partitions. So it does so only while the deployment has sources, for a
    `horizon` after a stray has come or gone, and while its clock is so far behind the present that
    running on could leave a stray too late to be joined.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        copying: Copying,
        merge: Merge,
        frontiers: Frontiers,
    ) -> None:
        self._settings, self._number, self._copying = settings, number, copying
        self._merge, self._frontiers = merge, frontiers
        self._has_sources = bool(layout.reshaped or settings.mapping.topics)
        self._topics = {s: topic for topic, s in worker_inputs(layout).items() if is_copy(s)}
        merged = self._topics.keys() - {COPY + PROFILE}
        self._in_order = {source: Lane(merge.clock, settings.horizon) for source in merged}
        # The offsets of the copies that wait, and at least one of each run of the others.
        self._met = dict.fromkeys(merged, np.zeros(0, np.int64))
        self._due_ms: dict[int, int | None] = {}  # by offset, for the records being decoded
        self._kept: dict[int, Promise] = {}  # by source, the last whose copies have been read
        self._next_to_keep: dict[int, Promise] = {}
        self._missing: set[int] = set()  # the sources whose topics have been deleted

    @property
    def are_expected(self) -> bool:
        last, clock, horizon = self._copying.last_due_ms, self._merge.clock, self._settings.horizon
        is_lately = last is not None and clock < last + horizon
        is_old = clock < now_ms() - horizon // 2
        return bool(self._topics) and (self._has_sources or is_lately or is_old)

    def are_complete(self, until_ms: int) -> bool:
        """Whether every copy has been read of what was sent, or had happened, by then."""
        promises = [self._kept.get(source) for source in self._in_order.keys() - self._missing]
        return all(
            one and (one.ended_ms if one.limit == NEVER else one.limit) >= until_ms
            for one in promises
        )

    def go_on_without(self, source: int) -> None:
        """Its topic is missing, so it holds no copy to wait for."""
        self._missing.add(source)

    def unapplied(self, source: int, records: list[ConsumerRecord]) -> list[ConsumerRecord]:
        """Those that no earlier owner has applied, ready to be decoded."""
        done, offsets = self._copying.done.get(source), [one.offset for one in records]
        if source in self._met:
            self._met[source] = np.append(self._met[source], offsets)
        if done and offsets[0] < done[-1]:
            is_done = np.searchsorted(done, offsets, side="right") % 2
            records = [one for one, skip in zip(records, is_done, strict=True) if not skip]
        self._due_ms = {record.offset: unpack(record) for record in records}
        return records

    def stamp(self, source: int, decoded: Decoded[ConsumerRecord]) -> None:
        """Give the events of the last `unapplied` the times at which they are due."""
        rows = decoded.events.rows
        if source not in self._in_order or not len(rows):
            return
        times = [self._due_ms[record.offset] for record in decoded.accepted]
        sizes = rows["slate"][rows["slate"] > 0]
        rows["at"] = np.repeat([NEVER if one is None else one for one in times], sizes)
        if None in times:
            in_order = rows[is_in_order := rows["at"] == NEVER]
            self._in_order[source].stamp(in_order)
            rows["at"][is_in_order] = in_order["at"]
        self._copying.note_time(int(rows["at"].max()))

    def merge(self, source: int, events: Events, fetched: Slice, now: float) -> None:
        """With several writers, some transaction is open most of the time."""
        at_end = fetched.at_end or fetched.behind_open_transaction
        is_expected, through = self.are_expected, self._in_order[source].time
        self._merge.add(
            source, events, at_end=at_end, now=now, is_idle=not is_expected, through=through
        )
        if not is_expected:
            return
        if not (promise := self._kept.get(source)):
            self._merge.promise(source, self._merge.clock, None)
        elif at_end and self._merge.is_live and is_recent(promise.ended_ms, self._settings):
            self._merge.promise(source, promise.limit, now - _TRANSIT_S)
        else:
            ended_at = time.monotonic() - (now_ms() - promise.ended_ms) / 1000
            self._merge.promise(source, promise.limit, min(ended_at, now))

    def note_read(self, source: int, offsets: Mapping[int, int]) -> None:
        """Take up the latest promise that has come true, given each source's next offset.

        A user's attributes go before their events.
        """

        def is_kept(promise: Promise) -> bool:
            return all(
                offsets[one] >= promise.ends.get((self._topics[one], self._number), NEVER)
                for one in {source, COPY + PROFILE} - self._missing
            )

        if latest := self._frontiers.promise_for(self._number):
            awaited = self._next_to_keep.setdefault(source, latest)
            if kept := next(filter(is_kept, (latest, awaited)), None):
                self._kept[source], self._next_to_keep[source] = kept, latest
            elif (self._topics[source], self._number) not in awaited.ends:
                self._next_to_keep[source] = latest

    def note_applied(self, offsets: Mapping[int, int]) -> None:
        """All before each source's next offset have been applied, but for those in the merge."""
        done = self._copying.done
        for source in self._in_order:
            read, waiting = offsets[source], np.unique(self._merge.waiting_offsets(source))
            between = np.column_stack([waiting + 1, np.append(waiting, read)[1:]])
            # Most of those gaps hold only a transaction's marker, and need no committing.
            firsts, stops = self._met[source].searchsorted(between).T
            between = between[firsts < stops]
            self._met[source] = np.union1d(waiting, between[:, 0])
            earlier = np.array(done.pop(source, []), np.int64).clip(min=read).reshape(-1, 2)
            spans = np.concatenate([between, earlier])
            if len(spans := spans[spans[:, 0] < spans[:, 1]]):
                done[source] = spans.ravel().tolist()

    def stalls(self) -> list[str]:
        if not self.are_expected or not self._merge.waiting():
            return []
        return [
            f"Partition {number} has stopped saying how far it has re-keyed its inputs. Lists go "
            "on, and learning waits for it; check its worker."
            for number in self._frontiers.silent()
        ]
