"""Where a partition stands in its input topics, as it is committed with the state."""

from dataclasses import replace
from typing import Self

import msgspec

from freshrank.core.serving.serving_time import Anchor
from freshrank.kernels.columns import Array
from freshrank.runtime.notice import Notice
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.schema.formats import USERS
from freshrank.state.store import Store
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.intake import resume
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Handover, announce

OFFSETS_KEY = b"inputs"
Judged = tuple[int, dict[str, bool]]  # actions before this offset, under these declared kinds


def kinds_by_topic(topics: Topics) -> dict[str, int]:
    return {
        topics.impressions: IMPRESSION,
        topics.clicks: CLICK,
        topics.dislikes: DISLIKE,
        topics.users: PROFILE,
        topics.actions: ACTION,
    }


def worker_inputs(layout: Layout) -> dict[str, int]:
    """The topics that workers read now, with the kind of event on each."""
    kinds = kinds_by_topic(layout.inputs)
    return {topic: kind for topic, kind in kinds.items() if topic not in layout.unread}


class DislikeTimes:
    """The times of the last dislikes that were read, by which a handover loses sight of none."""

    def __init__(self) -> None:
        self.newest_ms = 0
        self._last: dict[int, tuple[int, int]] = {}  # by source: offset, time

    def note(self, source: int, events: Array) -> None:
        if len(dislikes := events[events["kind"] == DISLIKE]):
            self._last[source] = int(dislikes["offset"][-1]), int(dislikes["ts"][-1])
            self.newest_ms = max(self.newest_ms, int(dislikes["ts"][-1]))

    def unapplied_ms(self, applied: dict[int, int]) -> int:
        """The time of the last that is at or beyond these offsets, or 0."""
        return max((ts for kind, (at, ts) in self._last.items() if at >= applied[kind]), default=0)


class CommittedOffsets(msgspec.Struct):
    """A partition's input offsets, by kind of event, and all else that is committed with them."""

    format: int
    applied: dict[int, int] = {}  # the first record whose events the state does not reflect
    checked: dict[int, int] = {}  # the first that has not had its chance to be a dead letter
    judged: list[Judged] = []  # for the actions between those two
    dead_letters: int = 0
    expired: int = 0  # offsets that left Kafka before they were applied
    disliked: list[str] = []  # users whose published list may still hold a disliked item
    forgetting: dict[str, int] = {}  # users to erase, and when that was asked
    forgetting_from: int = 0  # the offset of the first of those requests
    dislike_ms: int = 0  # no list may go out before the dislike at this time has been read again
    handover: Handover | None = None
    topic_ids: dict[str, str] = {}  # of the topics in which those offsets count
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

    def hand_over(self, topics: Topics) -> None:
        """Leave to the router all that the state does not reflect, and begin on its topics."""
        if self.forgetting:
            self.applied[PROFILE], self.forgetting = self.forgetting_from, {}
        read = Topics.under(topics.prefix)  # a mapping may only now have claimed these names
        if read.actions not in self.topic_ids:
            read = replace(read, actions=topics.actions)
        applied, checked = (
            {topic: by_kind[k] for topic, k in kinds_by_topic(read).items() if k in by_kind}
            for by_kind in (self.applied, self.checked)
        )
        self.handover = Handover(applied, checked, self.topic_ids)
        self.applied, self.checked, self.topic_ids = {}, {}, {}

    def reconcile(
        self, kind: int, source: tuple[str, int], topic_id: str | None, held: range
    ) -> None:
        """Fit the offset in one (topic, partition) to it as it is now, and report any loss."""
        topic, stored = source[0], self.applied.get(kind)
        replaced = topic.replace("native-actions", "actions")
        if replaced != topic and self.topic_ids.pop(replaced, ""):
            stored, self.checked[kind] = None, 0  # they counted in the topic that this replaces
        found = resume(source, stored, held, self.topic_ids.get(topic), topic_id)
        self.expired += found.expired
        if found.is_recreated:
            waited = self.checked.pop(kind, 0) - (stored or 0)  # read, and now gone for good
            self.expired += max(waited, 0)
            if kind == PROFILE:
                self.forgetting_from = found.offset
        self.applied[kind] = found.offset
        self.checked[kind] = min(self.checked.get(kind, 0), held.stop)
        if topic_id:
            self.topic_ids[topic] = topic_id
        if found.notice:
            announce(self.notices, found.notice)
