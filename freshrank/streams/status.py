"""A deployment's state, from the reports that its processes commit."""

from collections import Counter

import msgspec

from freshrank.config import Settings
from freshrank.core.progress import Learned, Tally
from freshrank.streams.control import Reports, now_ms, partition_key
from freshrank.streams.reading import read
from freshrank.streams.topics import Topics, admin_client, offset_ranges

_ALIVE_SESSIONS = 2


class Status(msgspec.Struct, frozen=True):
    """`docs/cli.md` explains each field."""

    learned: Learned
    skipped: dict[str, int]
    dead_letters: int
    model_version: int
    model: str | None
    log_loss: float | None
    open_impressions: int
    users: int
    lag: int
    partitions: int
    live_partitions: int
    live_trainer: bool


def read_status(settings: Settings) -> Status:
    topics, reports = Topics.under(settings.prefix), Reports()
    for record in read(settings, topics.control):
        reports.note(topics.control, record.key, record.value)
    with admin_client(settings) as admin:
        partitions = len(admin.describe_topics([topics.impressions])[0]["partitions"])
    inputs = topics.impressions, topics.clicks, topics.dislikes
    lag = 0
    places = [(topic, number) for topic in inputs for number in range(partitions)]
    for (topic, number), held in offset_ranges(settings, places).items():
        report = reports.partitions.get(partition_key(number))
        lag += max(held.stop - max(report.offsets[topic] if report else 0, held.start), 0)

    trainer, workers = reports.trainer, reports.partitions.values()
    tally = trainer.tally if trainer else Tally()
    skipped: Counter[str] = Counter()
    for worker in workers:
        skipped.update(worker.skipped)
    alive_since = now_ms() - _ALIVE_SESSIONS * settings.session_timeout
    return Status(
        learned=tally.learned,
        skipped=dict(skipped),
        dead_letters=sum(report.dead_letters for report in [*workers, trainer] if report),
        model_version=trainer.version if trainer else 0,
        model=trainer.shape["model"] if trainer else None,
        log_loss=tally.log_loss,
        open_impressions=trainer.open_impressions if trainer else 0,
        users=sum(worker.users for worker in workers),
        lag=lag,
        partitions=partitions,
        live_partitions=sum(worker.written_ms > alive_since for worker in workers),
        live_trainer=trainer is not None and trainer.written_ms > alive_since,
    )
