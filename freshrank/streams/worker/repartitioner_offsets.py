"""Where the router goes on in each of its sources."""

from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.admin import Identity
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.topic_watch import TopicWatch
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.intake import recreation, resume
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import RouterReport, announce, now_ms


async def last_report(settings: Settings, layout: Layout, watch: TopicWatch) -> RouterReport:
    """The first router begins where every partition's worker has stopped reading."""
    control = Control()

    def note(records: list[ConsumerRecord]) -> None:
        for record in records:
            control.note(record.topic, record.key, record.value)

    async with TopicReader(settings, layout.topics.control) as reader:
        async for records in reader.catch_up(past_open_transactions=True):
            note(records)
        while not control.router and len(control.handovers()) < layout.partitions:
            note(await reader.poll(0.2))
    if control.router:
        return control.router
    report, found = RouterReport(CONTROL.version, now_ms()), await watch.look()
    report.topic_ids = {topic: one.id for topic, one in found.items() if one.id}
    for number, handover in control.handovers().items():
        for topic, offset in handover.applied.items():
            # Some partitions' workers may have moved on to a re-created topic, and others not.
            was = handover.topic_ids.get(topic)
            if was and was != report.topic_ids.setdefault(topic, was):
                announce(report.notices, recreation((topic, number), offset))
                continue
            report.offsets.setdefault(topic, {})[number] = offset
            report.checked.setdefault(topic, {})[number] = handover.checked.get(topic, 0)
    return report


def reconcile(
    report: RouterReport, found: dict[str, Identity], held: dict[tuple[str, int], range]
) -> dict[TopicPartition, int]:
    """Fit the offsets to the sources as they are now, and own up to whatever has been lost."""
    offsets = {}
    for topic, identity in found.items():
        stored, was = report.offsets.pop(topic, {}), report.topic_ids.get(topic)
        for number in range(identity.partitions):
            tp = TopicPartition(topic, number)
            fitted = resume(tp, stored.get(number), held[tp], was, identity.id)
            offsets[tp] = fitted.offset
            report.expired += fitted.expired
            if fitted.is_recreated:
                report.checked.pop(topic, None)
            if fitted.notice:
                announce(report.notices, fitted.notice)
        if identity.id:
            report.topic_ids[topic] = identity.id
    return offsets
