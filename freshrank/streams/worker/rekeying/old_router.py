"""Takes over from format 1's router, which copied every input for all partitions."""

from freshrank.config import Settings
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import TransactionalProducer
from freshrank.streams.topics.control import ROUTER_KEY, Control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Handover, RouterReport
from freshrank.streams.worker.offsets import COPY, CommittedOffsets

_TIMEOUT_S = 10


async def last_report(settings: Settings, layout: Layout) -> RouterReport | None:
    """The router is fenced first, so that this stays its last."""
    topics, control = layout.topics, Control()
    fence = TransactionalProducer(settings, topics.name("router"), topics.workers, _TIMEOUT_S)
    try:
        await fence.fence()
    finally:
        await fence.close()
    async with TopicReader(settings, topics.control) as reader:
        async for records in reader.catch_up(past_open_transactions=True):
            for record in records:
                if record.key == ROUTER_KEY:
                    control.note(record.topic, record.key, record.value)
    return control.router


def take_over(
    committed: CommittedOffsets,
    handover: Handover,
    router: RouterReport | None,
    number: int,
    partitions: int,
) -> None:
    """The partition's offsets count in the copies. Its share of the inputs goes on from where the
    router stopped or, if that never began, from where the partition had left them."""
    left = {topic: {number: offset} for topic, offset in handover.applied.items()}
    committed.copying.offsets = {
        topic: {n: offset for n, offset in offsets.items() if n % partitions == number}
        for topic, offsets in (router.offsets if router else left).items()
    }
    committed.copying.checked = dict(handover.checked)
    committed.applied = {COPY + kind: offset for kind, offset in committed.applied.items()}
    committed.checked = {COPY + kind: offset for kind, offset in committed.checked.items()}
    committed.handover = None
