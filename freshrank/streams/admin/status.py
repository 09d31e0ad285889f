"""A deployment's state, from the reports that its processes commit."""

from collections import Counter
from operator import attrgetter

import msgspec

from freshrank.config import Settings
from freshrank.core.fit.findings import Fit, gist
from freshrank.core.serving.served_clicks import ServedClicks
from freshrank.runtime.status import Status
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.admin import offset_ranges, partition_counts
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.control import Control, read_control
from freshrank.streams.topics.layout import survey
from freshrank.streams.topics.reports import PartitionReport, RouterReport, now_ms
from freshrank.streams.topics.trainer_report import TrainerReport

_LATELY_MS = 60_000


def read_status(settings: Settings) -> Status:
    reports, (topics, counts, _) = read_control(settings), survey(settings)
    ranges = offset_ranges(settings, input_partitions(settings, topics, reports))
    return status_of(settings, reports, counts[topics.changelog], ranges)


def input_partitions(settings: Settings, topics: Topics, reports: Control) -> list[tuple[str, int]]:
    """Wherever an event can be waiting: in an input, or among the copies.

    Until it has been read, `actions` may be another program's.
    """
    names = [*settings.mapping.topics]
    names += {topic for topic, _ in reports.progress()} - {topics.users, topics.rekeyed().users}
    for stage in (topics, topics.rekeyed()):
        names += stage.impressions, stage.clicks, stage.dislikes
    counts = partition_counts(settings, names)
    return [(name, number) for name, count in counts.items() for number in range(count)]


def status_of(
    settings: Settings, reports: Control, partitions: int, ranges: dict[tuple[str, int], range]
) -> Status:
    """`ranges` holds the offsets of the `input_partitions`."""
    progress = reports.progress()
    lag = sum(
        max(held.stop - max(progress.get(partition, 0), held.start), 0)
        for partition, held in ranges.items()
    )
    router = reports.router or RouterReport(CONTROL.version, written_ms=0)
    trainer = reports.trainer or TrainerReport(CONTROL.version, written_ms=0, fingerprint={})
    tally = trainer.tally
    workers, skipped = reports.partitions.values(), Counter(tally.skipped)
    for worker in workers:
        skipped.update(worker.skipped)
    unmapped = router.unmapped + sum(worker.copying.unmapped for worker in workers)
    skipped.update(+Counter(unmapped=unmapped, expired=router.expired))
    misfits = {gist(misfit): misfit for worker in workers for misfit in worker.misfits}
    everyone: list[PartitionReport | TrainerReport] = [*workers, trainer]
    stalls = [stall for one in everyone if one.is_recent(settings) for stall in one.stalls]
    notices = [notice for one in everyone for notice in one.notices]
    return Status.of(
        tally,
        trainer.roster,
        trainer.measured,
        ServedClicks.total(worker.served for worker in workers),
        Fit.total([Fit(lookalikes=trainer.lookalikes), *(worker.fit for worker in workers)]),
        misfits.values(),
        at_ms=now_ms(),
        trainer_reported_ms=trainer.written_ms,
        uniform_users=sum(worker.uniform_users for worker in workers),
        items=trainer.items,
        frequent_items=trainer.frequent_items,
        warm_up_left=trainer.warm_up_left,
        latest_dead_letters=msgspec.UNSET,
        skipped=dict(skipped),
        dead_letters=trainer.dead_letters
        + router.dead_letters
        + sum(worker.dead_letters for worker in workers),
        model_version=trainer.version,
        model=trainer.fingerprint.get("model"),
        open_impressions=trainer.open_impressions,
        users=sum(worker.users for worker in workers),
        lag=lag,
        partitions=partitions,
        live_partitions=sum(worker.is_recent(settings) for worker in workers),
        live_trainer=trainer.is_recent(settings),
        trainers=trainer.trainers,
        paused=reports.paused,
        held=trainer.held,
        click_outage=trainer.click_outage,
        dropped_updates=trainer.dropped_updates,
        drifts=trainer.drifts,
        last_drift_ms=trainer.last_drift_ms,
        surfaces=sorted({name for worker in workers for name in worker.surfaces}),
        waiting_for_lists=sum(one.waiting_for_lists for one in workers if one.is_recent(settings)),
        overdue_for_lists=sum(one.overdue_for_lists for one in workers if one.is_recent(settings)),
        rekeyed=any(map(_is_copying, workers)),
        copied={
            "mapped": sum(worker.copying.mapped for worker in workers),
            "misplaced": sum(worker.copying.misplaced for worker in workers),
        },
        rekeying_waits=max((worker.waiting_for for worker in workers), default=""),
        stalls=list(dict.fromkeys(stalls)),
        notices=sorted(notices, key=attrgetter("at_ms")),
    )


def _is_copying(report: PartitionReport) -> bool:
    has_strays = now_ms() - report.copying.misplaced_ms < _LATELY_MS
    return has_strays or bool(report.sources or report.handover)
