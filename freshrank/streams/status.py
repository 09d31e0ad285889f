"""A deployment's state, from the reports that its processes commit."""

from collections import Counter

import msgspec

from freshrank.config import Settings
from freshrank.core.progress import Learned
from freshrank.formats import FORMAT
from freshrank.streams.control import Control, TrainerReport, partition_key, read_control
from freshrank.streams.topics import Topics, admin_client, offset_ranges


class Status(msgspec.Struct, frozen=True):
    """`docs/cli.md` explains each field."""

    learned: Learned
    skipped: dict[str, int]
    dead_letters: int
    model_version: int
    model: str | None
    log_loss: float | None
    overall_log_loss: float | None
    open_impressions: int
    users: int
    lag: int
    partitions: int
    live_partitions: int
    live_trainer: bool
    paused: bool
    held: bool
    click_outage: bool
    dropped_updates: int
    drifts: int
    last_drift_ms: int | None


def read_status(settings: Settings) -> Status:
    topics, reports = Topics.under(settings.prefix), read_control(settings)
    with admin_client(settings) as admin:
        partitions = len(admin.describe_topics([topics.impressions])[0]["partitions"])
    ranges = offset_ranges(settings, input_places(topics, partitions))
    return status_of(settings, reports, partitions, ranges)


def input_places(topics: Topics, partitions: int) -> list[tuple[str, int]]:
    inputs = topics.impressions, topics.clicks, topics.dislikes
    return [(topic, number) for topic in inputs for number in range(partitions)]


def status_of(
    settings: Settings, reports: Control, partitions: int, ranges: dict[tuple[str, int], range]
) -> Status:
    """`ranges` holds the offsets of the `input_places`."""
    lag = 0
    for (topic, number), held in ranges.items():
        report = reports.partitions.get(partition_key(number))
        lag += max(held.stop - max(report.offsets[topic] if report else 0, held.start), 0)

    trainer = reports.trainer or TrainerReport(FORMAT, written_ms=0, shape={})
    tally = trainer.tally
    workers, skipped = reports.partitions.values(), Counter(tally.skipped)
    for worker in workers:
        skipped.update(worker.skipped)
    return Status(
        learned=tally.learned,
        skipped=dict(skipped),
        dead_letters=trainer.dead_letters + sum(worker.dead_letters for worker in workers),
        model_version=trainer.version,
        model=trainer.shape.get("model"),
        log_loss=tally.log_loss,
        overall_log_loss=tally.summed_log_loss / tally.predictions if tally.predictions else None,
        open_impressions=trainer.open_impressions,
        users=sum(worker.users for worker in workers),
        lag=lag,
        partitions=partitions,
        live_partitions=sum(worker.is_recent(settings) for worker in workers),
        live_trainer=trainer.is_recent(settings),
        paused=reports.paused,
        held=trainer.held,
        click_outage=trainer.click_outage,
        dropped_updates=trainer.dropped_updates,
        drifts=trainer.drifts,
        last_drift_ms=trainer.last_drift_ms,
    )
