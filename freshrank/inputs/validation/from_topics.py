"""A sample of the topics: the same share of the end of every partition. It leaves no trace."""

import asyncio
import math
import re
import time

import polars as pl
from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.inputs.topics.translation import Translated, Translator
from freshrank.inputs.validation.sample import EVENTS, BadRecords, Sample, as_columns, as_text
from freshrank.messages import Action, Attributes, Feedback, Impression, ItemUpdate
from freshrank.schema.decoding import BadRecordError, head_of
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, kind_and_key
from freshrank.streams.kafka.fetching import fetch
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.intake import consumer_at, held_offsets, require_mapped
from freshrank.streams.topics.layout import survey
from freshrank.streams.topics.reports import now_ms

_LEAST = 200  # records of each partition, so that a quiet one is seen too
_STALL_S = 30

_Row = tuple[int, str, str, int, str | None, str | None, int | None, int, bool]


def sample_topics(settings: Settings, size: int) -> Sample:
    require_mapped(settings)
    topics, counts, obstacle = survey(settings)
    collector = _Collector(settings, topics, counts)
    held = held_offsets(settings, [*collector.translator.topics, topics.items])
    if not held:
        raise FreshrankError(
            f"there is no topic {topics.impressions} at {settings.kafka}; check --kafka and "
            "--prefix, or name your own topics under [sources]"
        )
    share = size / max(sum(map(len, held.values())), 1)
    starts = {
        tp: max(offsets.stop - max(math.ceil(share * len(offsets)), _LEAST), offsets.start)
        for tp, offsets in held.items()
    }
    try:
        asyncio.run(_read(settings, starts, collector))
    except (KafkaError, TimeoutError) as error:
        raise FreshrankError(f"cannot read from Kafka at {settings.kafka}: {error!r}") from error

    sample = collector.finish()
    if obstacle:
        sample.advice.append(f"Actions on {topics.actions} would not be read: {obstacle}.")
    for (tp, kind), ts in collector.earliest.items():
        # Retention can part feedback from its impression just as sampling can.
        if starts[tp] > (0 if kind == IMPRESSION else held[tp].start):
            sample.whole_from = max(sample.whole_from, ts)
    return sample


async def _read(
    settings: Settings, starts: dict[TopicPartition, int], collector: "_Collector"
) -> None:
    async with consumer_at(settings, starts) as consumer:
        ends = await consumer.end_offsets(list(starts))
        positions, moved_at = dict(starts), time.monotonic()
        while wanted := {tp: offset for tp, offset in positions.items() if offset < ends[tp]}:
            for tp, fetched in (await fetch(consumer, wanted, 0.1)).items():
                for record in fetched.records:
                    if record.offset < ends[tp]:
                        collector.add(record)
                if fetched.end > positions[tp]:
                    positions[tp], moved_at = fetched.end, time.monotonic()
            if time.monotonic() - moved_at > _STALL_S:
                raise TimeoutError(f"nothing came for {_STALL_S} s")


class _Collector:
    def __init__(self, settings: Settings, topics: Topics, counts: dict[str, int]) -> None:
        self.translator = Translator(settings, topics, {topics.actions} - counts.keys())
        self.earliest: dict[tuple[TopicPartition, int], int] = {}
        self._settings, self._topics, self._counts = settings, topics, counts
        self._heads = settings.heads
        self._sample = Sample()
        self._rows: list[_Row] = []
        self._contexts: list[Attributes] = []
        self._bad: dict[str, BadRecords] = {}
        self._misplaced = 0

    def add(self, record: ConsumerRecord) -> None:
        self._sample.records += 1
        try:
            found = self.translator.translate(record, now_ms())
        except BadRecordError as error:
            sort = re.sub(r"\d+|'.*'", "", f"{record.topic} {error}")
            where = f"{record.topic} partition {record.partition} offset {record.offset}"
            self._bad.setdefault(sort, BadRecords(str(error), 0, where)).count += 1
            return
        self._sample.unmapped += not found
        for translated in found:
            self._note(record, translated)

    def finish(self) -> Sample:
        sample = self._sample
        sample.events = pl.DataFrame(self._rows, EVENTS, orient="row")
        sample.context = as_columns(self._contexts)
        sample.bad = sorted(self._bad.values(), key=lambda bad: -bad.count)
        paths = self.translator.never_found()
        sample.advice = [f"No record has a value at {name}; check the path." for name in paths]
        sample.rekeying = self._reasons_to_rekey()
        return sample

    def _note(self, record: ConsumerRecord, translated: Translated) -> None:
        section, event, _ = translated
        if isinstance(event, ItemUpdate):
            return
        user = str(event.user)
        if record.topic in self._topics.keyed_inputs:
            self._misplaced += partition_of(user, self._counts[record.topic]) != record.partition
        if not isinstance(event, Impression | Feedback | Action):
            return
        ts, own_id = int(event.ts or 0), as_text(event.id)
        if not isinstance(event, Impression):
            kind, key, undo = CLICK if section == "clicks" else DISLIKE, 0, False
            if isinstance(event, Action):
                (kind, key), undo = kind_and_key(head_of(event, self._heads)), bool(event.undo)
            named = as_text(event.impression)
            self._rows.append((kind, user, str(event.item), ts, own_id, named, None, key, undo))
        else:
            kind = IMPRESSION
            for position, item in enumerate(event.items or [event.item], event.position or 0):
                self._rows.append((kind, user, str(item), ts, own_id, None, position, 0, False))
                self._contexts.append(event.context or {})
        lane = TopicPartition(record.topic, record.partition), kind
        self.earliest[lane] = min(self.earliest.get(lane, ts), ts)

    def _reasons_to_rekey(self) -> list[str]:
        topics, counts = self._topics, self._counts
        sizes = {n: counts[n] for n in (*topics.keyed_inputs, topics.changelog) if n in counts}
        listed = ", ".join(f"{name} has {count}" for name, count in sizes.items())
        reasons = {
            "the deployment has switched already": topics.rekeyed().impressions in counts,
            "the topics are mapped": self._settings.sources.topics(),
            f"the partition counts differ ({listed})": len(set(sizes.values())) > 1,
            f"{self._misplaced:,} records are not in their user's partition": self._misplaced,
        }
        return [reason for reason, holds in reasons.items() if holds]
