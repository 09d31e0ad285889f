"""The findings about a sample. `docs/connecting.md` explains each."""

from collections.abc import Iterator

import msgspec
import polars as pl

from freshrank.config import Duration, Settings
from freshrank.inputs.validation import joining, leaks
from freshrank.inputs.validation.sample import BadRecords, Sample
from freshrank.schema.events import BEGINNING, CLICK

_WINDOWS = "5s 10s 15s 30s 1m 2m 5m 10m 15m 30m 1h 2h 6h 12h 1d"
_PERCENTILES = 50, 90, 95, 99
_LEAST_CLICKS = 20  # to suggest a window
_LEAST_JOIN_RATE = 0.5
_MOST_BAD = 0.01
_MAX_REASONS = 20


class Leak(msgspec.Struct):
    """A field that may give a label away."""

    name: str
    used: bool  # as context
    evidence: str
    by_name_only: bool


class Report(msgspec.Struct):
    """All that `freshrank validate` has found."""

    records: int
    impressions: int
    clicks: int
    dislikes: int
    actions: dict[str, int]  # by declared kind
    undos: int
    unmapped: int
    resends: int
    duplicates_without_id: int
    bad_records: int
    bad_reasons: list[BadRecords]
    rekeying: list[str] | None
    join_rate: float | None = None
    click_delay_ms: dict[str, int] = {}
    within_window: float | None = None
    suggested_window: str | None = None
    leaks: list[Leak] = []
    problems: list[str] = []
    advice: list[str] = []


def examine(sample: Sample, settings: Settings) -> Report:
    events = sample.events
    if sample.labels is not None:
        counts = sample.labels.sum().row(0, named=True)
    else:
        given = events.filter(undo=False)
        counts = {head.name: given.filter(joining.is_of(head)).height for head in settings.heads}
    report = Report(
        records=sample.records,
        impressions=sample.shown.height,
        clicks=counts.pop("click"),
        dislikes=counts.pop("dislike"),
        actions=counts,
        undos=events.filter("undo").height,
        unmapped=sample.unmapped,
        resends=events.select(joining.is_resend().sum()).item(),
        duplicates_without_id=events.select(joining.is_unmarked_copy().sum()).item(),
        bad_records=sum(bad.count for bad in sample.bad),
        bad_reasons=sample.bad[:_MAX_REASONS],
        rekeying=sample.rekeying,
    )
    if (labels := sample.labels) is None:
        feedback, labels = joining.join(events, settings.window, settings.heads)
        _time_feedback(report, _judgeable(feedback, sample, settings), settings)
    report.leaks = list(_find_leaks(sample, labels))
    report.problems = list(_problems(report))
    report.advice = list(_advice(report, sample, settings))
    return report


def _judgeable(feedback: pl.DataFrame, sample: Sample, settings: Settings) -> pl.DataFrame:
    """Feedback near the sample's start may answer an impression from before it."""
    if sample.whole_from == BEGINNING:
        return feedback
    span = sample.events.select(pl.col("ts").max()).item() - sample.whole_from
    return feedback.filter(pl.col("ts") >= sample.whole_from + min(settings.horizon, span // 2))


def _time_feedback(report: Report, feedback: pl.DataFrame, settings: Settings) -> None:
    if feedback.height:
        report.join_rate = 1 - feedback["row"].null_count() / feedback.height
    firsts = feedback.filter(kind=CLICK).drop_nulls("row").group_by("row").agg(pl.min("delay"))
    if not len(delays := firsts["delay"]):
        return
    report.click_delay_ms = {
        f"p{share}": int(delays.quantile(share / 100, "higher") or 0) for share in _PERCENTILES
    }
    report.within_window = int((delays <= int(settings.window)).sum()) / len(delays)
    if len(delays) >= _LEAST_CLICKS:
        *shorter, longest = _WINDOWS.split()
        enough = (one for one in shorter if Duration.parse(one) >= report.click_delay_ms["p95"])
        report.suggested_window = next(enough, longest)


def _find_leaks(sample: Sample, labels: pl.DataFrame) -> Iterator[Leak]:
    labelled = sample.shown["ts"] >= sample.whole_from
    for used, fields in ((True, sample.context), (False, sample.unused)):
        for name, cells in fields.items():
            if cells is not None and (
                found := leaks.evidence(cells.filter(labelled), labels.filter(labelled))
            ):
                yield Leak(name, used, found, by_name_only=False)
            elif leaks.is_named_like_an_outcome(name):
                yield Leak(name, used, "it is named like an outcome", by_name_only=True)


def _problems(report: Report) -> Iterator[str]:
    """What would make the model learn something false, or nothing."""
    if report.bad_records > _MOST_BAD * report.records:
        share = f"{report.bad_records / report.records:.1%}" if report.records else "Some"
        yield f"{share} of the records cannot be used."
    elif not report.impressions:
        yield "There are no impressions."
    elif not report.clicks:
        yield "There are no clicks, so the model would learn that nobody clicks."
    if report.impressions and report.join_rate is not None and report.join_rate < _LEAST_JOIN_RATE:
        yield (
            f"Only {report.join_rate:.1%} of the feedback meets an impression. Check that both "
            "have the same user ids, item ids and impression ids, and times in the same unit."
        )
    for leak in report.leaks:
        if leak.used and not leak.by_name_only:
            yield f"The context field {leak.name} gives the label away; leave it out."


def _advice(report: Report, sample: Sample, settings: Settings) -> Iterator[str]:
    yield from sample.advice
    for name, count in report.actions.items():
        if report.impressions and not count:
            yield f"The kind {name} is declared, but the sample has none of it."
    if report.duplicates_without_id and not sample.is_flat:
        yield "Duplicates without an id are learned twice; give every event an id."
    if report.suggested_window and Duration.parse(report.suggested_window) > settings.horizon:
        yield f"That window needs a horizon at least as long; it is {settings.horizon} now."
