"""Where a partition stands in its input topics, as it is committed with the state."""

from collections.abc import Mapping
from typing import Self

import msgspec

from freshrank.core.serving.serving_time import Anchor
from freshrank.runtime.notice import Notice
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.schema.formats import USERS
from freshrank.state.store import Store
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.intake import Resumption, resume
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Copying, Handover, announce

OFFSETS_KEY = b"inputs"
COPY = 8  # an input's number is its kind of event, and so much more for a `rekeyed-*` topic
Judged = tuple[int, dict[str, bool]]  # actions before this offset, under these declared kinds


def is_copy(source: int) -> bool:
    return source >= COPY + ACTION


def kind_of(source: int) -> int:
    return source - COPY if is_copy(source) else source


def kinds_by_topic(topics: Topics) -> dict[str, int]:
    return {
        topics.impressions: IMPRESSION,
        topics.clicks: CLICK,
        topics.dislikes: DISLIKE,
        topics.users: PROFILE,
        topics.actions: ACTION,
    }


def worker_inputs(layout: Layout) -> dict[str, int]:
    """The topics that workers read a partition at a time, with the number of each as an input."""
    inputs = kinds_by_topic(layout.topics)
    if layout.has_copies:
        inputs |= {t: COPY + kind for t, kind in kinds_by_topic(layout.topics.rekeyed()).items()}
    return {t: source for t, source in inputs.items() if t not in layout.unread | layout.reshaped}


class CommittedOffsets(msgspec.Struct):
    """A partition's offsets, by the number of each input, and all else committed with them."""

    format: int
    applied: dict[int, int] = {}  # the first record whose events the state does not reflect
    checked: dict[int, int] = {}  # the first that has not had its chance to be a letter or a stray
    topics: dict[int, str] = {}  # in which those count; format 1 had only the usual names
    judged: list[Judged] = []  # for the native actions between those two
    copying: Copying = msgspec.field(default_factory=Copying)
    dead_letters: int = 0
    expired: int = 0  # offsets that left Kafka before they were applied
    disliked: list[str] = []  # users whose published list may still hold a disliked item
    forgetting: dict[str, int] = {}  # users to erase, and when that was asked
    handover: Handover | None = None
    topic_ids: dict[str, str] = {}  # of the topics in which the offsets count
    notices: list[Notice] = []
    anchor: Anchor = msgspec.field(default_factory=Anchor)
    erasures: int = 0  # commits in which users were erased
    erased_ms: int = 0  # the last of them
    nudged_ms: int = 0  # the last write that made the compacted topics close a segment
    commits: int = 0  # to the changelog; the partition's report has the same count
    rewound_ms: int = 0  # when the changelog was last found to have lost its end
    surfaces: list[str] = []  # the named ones on whose topics its users may have lists
    whole_from: int = 0  # the changelog's records from this offset on hold the whole state

    @classmethod
    def of(cls, store: Store, changelog: str) -> Self:
        stored = store.get(OFFSETS_KEY)
        return USERS.decode(stored, cls, changelog) if stored else cls(USERS.version)

    def arrange(self, layout: Layout, number: int) -> None:
        """Keep each offset with its topic. A native one that is no longer read directly joins the
        sources, as when it has grown or a mapping has claimed its name. It can also come back."""
        direct = {s: topic for topic, s in worker_inputs(layout).items() if not is_copy(s)}
        sources, checked = self.copying.offsets, self.copying.checked
        for usual, kind in kinds_by_topic(Topics.under(layout.topics.prefix)).items():
            was, now = self.topics.get(kind, usual), direct.get(kind)
            if kind in self.applied and was != now:
                sources[was] = {number: self.applied.pop(kind)}
                checked[was] = self.checked.pop(kind, 0)
            if now and (offset := sources.pop(now, {}).get(number)) is not None:
                self.applied[kind], self.checked[kind] = offset, checked.pop(now, 0)
        self.topics = direct

    def reconcile(
        self, source: int, tp: tuple[str, int], topic_id: str | None, held: range
    ) -> None:
        """Fit the offset in one input to it as it is now, and report any loss."""
        checked = self.checked.get(source, 0)
        found = self._resume(tp, self.applied.get(source), checked, topic_id, held)
        self.applied[source] = found.offset
        self.checked[source] = 0 if found.is_recreated else min(checked, held.stop)
        if done := self.copying.done.pop(source, None):
            self.copying.done[source] = [min(offset, self.checked[source]) for offset in done]
        if topic_id:
            self.topic_ids[tp[0]] = topic_id

    def reconcile_source(
        self, topic: str, number: int, topic_id: str | None, held: Mapping[int, range]
    ) -> None:
        """The same, for the partitions of a source that partition `number` copies."""
        stored, offsets = self.copying.offsets.get(topic, {}), {}
        for n, own in held.items():
            checked = self.copying.checked.get(topic, 0) if n == number else 0
            found = self._resume((topic, n), stored.get(n), checked, topic_id, own)
            offsets[n] = found.offset
            if checked:
                self.copying.checked[topic] = 0 if found.is_recreated else min(checked, own.stop)
        if number not in held:
            self.copying.checked.pop(topic, None)
        self.copying.offsets[topic] = offsets
        if topic_id:
            self.topic_ids[topic] = topic_id

    def _resume(
        self, tp: tuple[str, int], stored: int | None, checked: int, now: str | None, held: range
    ) -> Resumption:
        found = resume(tp, stored, held, self.topic_ids.get(tp[0]), now)
        self.expired += found.expired
        if found.is_recreated:
            self.expired += max(checked - (stored or 0), 0)  # read, and now gone for good
        if found.notice:
            announce(self.notices, found.notice)
        return found
