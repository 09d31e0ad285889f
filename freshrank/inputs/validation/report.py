"""The findings about a sample, by the real join."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from freshrank.config import Duration, Settings
from freshrank.core.fit.findings import Fit
from freshrank.core.fit.meter import joining_of, naming_of
from freshrank.core.joining.partition import Partition, Progress
from freshrank.inputs import doubts
from freshrank.inputs.validation import leaks
from freshrank.inputs.validation.sample import Report, Sample
from freshrank.kernels.columns import Array, take
from freshrank.schema.events import (
    ACTION,
    BEGINNING,
    CLICK,
    IMPRESSION,
    NEVER,
    Events,
    kind_and_key,
)
from freshrank.schema.examples import Examples
from freshrank.state.store import Store

_WINDOWS = "5s 10s 15s 30s 1m 2m 5m 10m 15m 30m 1h 2h 6h 12h 1d"
_LEAST_CLICKS = 20  # to suggest a window, or to judge what follows them
_MOST_BAD = 0.01
_SAME = "kind", "head", "undo", "user", "item", "position", "ts", "impression"


def examine(sample: Sample, settings: Settings) -> Report:
    report, rows, heads = sample.report, sample.events.rows, settings.heads
    rows["at"], start, is_shown = rows["ts"], sample.whole_from, rows["kind"] == IMPRESSION
    if start > BEGINNING:  # feedback near it may answer an impression from before it
        start += min(settings.horizon, (rows["ts"].max() - start) // 2)
    # Undos may come long after, and need no impression.
    events = take(sample.events, np.flatnonzero(is_shown | (rows["ts"] >= start) & ~rows["undo"]))
    examples, progress = _join(events, settings)
    serials, columns, _ = examples.label_changes(heads)
    shown, frame = np.flatnonzero(events.rows["kind"] == IMPRESSION), pl.DataFrame(rows)
    labels = {head.name: np.isin(shown, serials[columns == n]) for n, head in enumerate(heads)}
    report.leaks = list(leaks.find(sample, pl.DataFrame(labels), start))

    given = Counter(frame.filter(undo=False).select("kind", "head").rows())
    counts = report.actions = {head.name: given[kind_and_key(head)] for head in heads}
    report.clicks, report.dislikes = counts.pop("click"), counts.pop("dislike")
    report.impressions, report.undos = len(shown), int(rows["undo"].sum())
    report.resends, bare = progress.skipped.get("duplicate", 0), frame.filter(pl.col("id") <= 0)
    report.duplicates_without_id = bare.height - bare.unique(_SAME).height
    report.bad_records = sum(bad.count for bad in report.bad_reasons)
    report.bad_reasons = sorted(report.bad_reasons, key=lambda bad: -bad.count)[:20]
    items = doubts.coverage(events.item_names[shown], sample.items)
    users = doubts.coverage(events.user_names[shown[events.rows["slate"][shown] > 0]], sample.users)
    report.items_with_attributes, report.users_with_attributes = items.share, users.share
    fit = Fit(items, users, joining_of(progress), naming=naming_of(events.rows, report.resends))
    report.problems += _problems(sample, labels["click"][events.rows["ts"][shown] >= start])
    report.problems += doubts.unmet(fit, sample.name, sample.items, sample.users, events)
    report.advice += doubts.absent(report.actions if report.impressions else {})
    if not sample.is_flat:
        report.join_rate = fit.feedback.share
        report.problems += _views_after_clicks(frame)
        _time_clicks(report, events, settings)
        if report.duplicates_without_id:
            report.advice.append("Duplicates without an id are learned twice; give each an id.")
    return report


def _join(events: Events, settings: Settings) -> tuple[Examples, Progress]:
    """As a worker would, until every window has closed. An event's serial is its row."""
    with TemporaryDirectory(prefix="freshrank-") as folder, closing(Store(Path(folder))) as store:
        partition = Partition(store, settings.model_copy(update={"history": 1}))
        clock = int(events.rows["at"].max(initial=0))
        return partition.advance(events, clock, quiet_ms=NEVER), partition.progress


def _problems(sample: Sample, is_clicked: Array) -> Iterator[str]:
    report, may_be_flat = sample.report, sample.may_be_flat
    if report.bad_records > _MOST_BAD * report.records:
        if report.records:  # or else the file could not be read, which is a problem already
            share = min(report.bad_records / report.records, 1)
            yield f"{share:.1%} of the records cannot be used."
    elif not report.impressions:
        yield "There are no impressions."
    if report.impressions and (is_clicked.any() or not report.clicks):
        yield from doubts.one_sided(len(is_clicked), is_clicked.sum(), may_be_flat=may_be_flat)
    for leak in report.leaks:
        if leak.used and not leak.by_name_only:
            yield f"The context field {leak.name} gives the label away; leave it out."


def _time_clicks(report: Report, events: Events, settings: Settings) -> None:
    """The join tells when a declared kind meets its impression, so clicks go through it as one."""
    events = take(events, np.flatnonzero(np.isin(events.rows["kind"], (CLICK, IMPRESSION))))
    events.rows[["kind", "head"]][events.rows["kind"] == CLICK] = ACTION, 2
    steps = _join(events, settings.model_copy(update={"horizon": Duration.parse("1d")}))[0].steps
    joined = steps[steps["head"] != 0]
    if not len(delays := joined["at"] - events.rows["ts"][joined["serial"]]):
        return
    for share in (50, 90, 95, 99):
        report.click_delay_ms[f"p{share}"] = int(np.percentile(delays, share, method="higher"))
    report.within_window = float(np.mean(delays <= int(settings.window)))
    if len(delays) >= _LEAST_CLICKS:
        enough = (w for w in _WINDOWS.split() if Duration.parse(w) >= report.click_delay_ms["p95"])
        report.suggested_window = next(enough, "1d")
        if Duration.parse(report.suggested_window) > settings.horizon:
            report.advice.append(f"That window is longer than the horizon, {settings.horizon}.")


def _views_after_clicks(rows: pl.DataFrame) -> Iterator[str]:
    def is_shown(step: int, within_ms: int) -> pl.Expr:
        kind, ts = (pl.col(name).shift(-step) for name in ("kind", "ts"))
        return (kind == IMPRESSION) & ((ts - pl.col("ts")).abs() <= within_ms)

    is_followed = is_shown(-1, 600_000) & is_shown(1, 10_000) & (pl.col("slate").shift(-1) == 1)
    rows = rows.filter(pl.col("kind").is_in([CLICK, IMPRESSION]), ~pl.col("undo"))
    clicks = rows.with_columns(followed=is_followed.over("user", "item")).filter(kind=CLICK)
    if clicks.height >= _LEAST_CLICKS and (share := clicks["followed"].sum() / clicks.height) > 0.5:
        yield (
            f"{share:.0%} of the clicks are followed at once by an impression of that item alone. "
            "A view of the item's own page is no impression, and is learned as a negative; leave "
            "such views out of the mapping."
        )
