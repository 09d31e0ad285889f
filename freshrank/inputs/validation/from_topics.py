"""A sample of the topics: the same share of the end of every partition. It leaves no trace."""

import asyncio
import math
import re
from collections import defaultdict
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from freshrank.config import Settings
from freshrank.core.fit.lookalikes import Side
from freshrank.core.fit.meter import RecentValues
from freshrank.core.joining.merge import in_order
from freshrank.errors import FreshrankError
from freshrank.inputs.doubts import all_removed
from freshrank.inputs.topics.translation import Translator
from freshrank.inputs.validation.sample import BadRecords, Report, Sample
from freshrank.messages import Attributes
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, NEVER
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.intake import held_offsets, require_mapped
from freshrank.streams.topics.layout import survey
from freshrank.streams.topics.reports import now_ms

_LEAST = 200  # records of each partition, so that a quiet one is seen too
_REACH = 5_000_000  # records of one topic, which may hold years of events too
_KINDS = {"impressions": IMPRESSION, "clicks": CLICK, "dislikes": DISLIKE, "actions": ACTION}
_SOME: Attributes = {"": True}  # stands for an id's attributes, which need not be kept


def sample_topics(settings: Settings, size: int) -> Sample:
    require_mapped(settings)
    try:
        asyncio.run((sampler := _Sampler(settings, size)).read())
    except (KafkaError, TimeoutError) as error:
        raise FreshrankError(f"cannot read from Kafka at {settings.kafka}: {error!r}") from error
    return sampler.finish()


class _Sampler:
    def __init__(self, settings: Settings, size: int) -> None:
        topics, counts, obstacle = survey(settings)
        self._settings, self._topics, self._counts = settings, topics, counts
        self._translator = Translator(settings, topics, {topics.actions} - counts.keys())
        if not (held := held_offsets(settings, [*self._translator.topics, topics.items])):
            raise FreshrankError(
                f"there is no topic {topics.impressions} at {settings.kafka}; check --kafka and "
                "--prefix, or name your own topics under [sources]"
            )
        share = size / max(sum(map(len, held.values())), 1)
        self._ends = {tp: x[-max(math.ceil(share * len(x)), _LEAST) :] for tp, x in held.items()}
        self._held, self._report, self._misplaced = held, Report(), 0
        if obstacle:
            self._report.advice = [f"Actions on {topics.actions} would not be read: {obstacle}."]
        self._messages: dict[str, list[Any]] = defaultdict(list)  # by section
        self._described: dict[str, dict[str, Attributes]] = {"items": {}, "users": {}}
        self._is_removed: dict[str, bool] = {}  # each item, by its last record
        self._values = RecentValues(settings.declared, least=1)
        self._earliest: dict[tuple[TopicPartition, str], int] = {}
        self._bad: dict[str, BadRecords] = {}

    async def read(self) -> None:
        """A topic that has attributes is read whole for them, or their share would be wrong."""
        mapped = (one for one in self._settings.mapping.sections if one.role in self._described)
        whole = {self._topics.items, self._topics.users}.union(*(one.topics for one in mapped))
        for topic in sorted({tp.topic for tp in self._held}):
            offsets = (self._held if topic in whole else self._ends).items()
            held = {tp: own for tp, own in offsets if tp.topic == topic}
            reach = {tp: max(_REACH // len(held), len(self._ends[tp])) for tp in held}
            starts = {tp.partition: own[-reach[tp] :].start for tp, own in held.items()}
            if any(len(held[tp]) > reach[tp] for tp in held):
                self._report.advice.append(
                    f"Only the last {_REACH:,} records of {topic} were searched for attributes, "
                    "so more items and users may have them."
                )
            async with TopicReader(self._settings, topic, starts) as reader:
                async for records in reader.catch_up():
                    self._add(records)

    def finish(self) -> Sample:
        report, heads, declared = self._report, self._settings.heads, self._settings.declared
        misfits = self._translator.misfits(with_values=True)
        report.problems = [*misfits, *map(str, self._values.lookalikes())]
        report.problems += all_removed(self._is_removed)
        report.bad_reasons, report.rekeying, parts = [*self._bad.values()], self._why_rekey(), []
        for name, own in self._messages.items():
            received = [NEVER >> 1] * len(own)  # their times are settled
            parts.append(to_events(_KINDS[name], own, range(len(own)), received, heads, declared))
            parts[-1].rows["at"] = parts[-1].rows["ts"]
        sample = Sample(report, in_order(parts), self._described["items"], self._described["users"])
        sample.context = {key for one in self._messages["impressions"] for key in one.context or ()}
        for (tp, section), ts in self._earliest.items():
            # Retention can part feedback from its impression just as sampling can.
            if self._ends[tp].start > (0 if section == "impressions" else self._held[tp].start):
                sample.whole_from = max(sample.whole_from, ts)
        return sample

    def _add(self, records: list[ConsumerRecord]) -> None:
        outcomes = self._translator.translate(records, now_ms()) if records else []
        for record, outcome in zip(records, outcomes, strict=True):
            tp, error = TopicPartition(record.topic, record.partition), outcome.error
            if is_sampled := record.offset in self._ends[tp]:
                self._report.records += 1
                self._report.unmapped += not (outcome.messages or error)
            if is_sampled and error:
                sort = re.sub(r"\d+|'.*'", "", f"{tp.topic} {error}")
                where = f"{tp.topic} partition {tp.partition} offset {record.offset}"
                self._bad.setdefault(sort, BadRecords(str(error), 0, where)).count += 1
            for section, message, *_ in outcome.messages:
                if is_sampled or section in self._described:
                    self._note(tp, section, message)

    def _note(self, tp: TopicPartition, section: str, message: Any) -> None:
        if tp.topic in self._topics.keyed_inputs:
            self._misplaced += partition_of(str(message.user), self._counts[tp.topic]) != tp[1]
        if section in self._described:
            side: Side = "item" if section == "items" else "user"
            self._values.add(side, name := str(getattr(message, side)), message.attributes)
            if side == "item":
                self._is_removed[name] = message.removed
            if message.attributes:
                self._described[section][name] = _SOME
            return
        if section == "impressions":
            self._values.add("context", self._report.records, message)
        self._messages[section].append(message)
        self._earliest[tp, section] = min(self._earliest.get((tp, section), NEVER), message.ts)

    def _why_rekey(self) -> list[str]:
        topics, counts = self._topics, self._counts
        sizes = {n: counts[n] for n in (*topics.keyed_inputs, topics.changelog) if n in counts}
        listed = ", ".join(f"{name} has {count}" for name, count in sizes.items())
        reasons = {
            "the topics are mapped": self._settings.mapping.topics,
            f"the partition counts differ ({listed})": len(set(sizes.values())) > 1,
            f"{self._misplaced:,} records are not in their user's partition": self._misplaced,
        }
        return [reason for reason, holds in reasons.items() if holds]
