"""A sample of a file: all the rows of some of its users, so that their events still join."""

from pathlib import Path

import numpy as np
import polars as pl

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.inputs.doubts import idle, may_be_flat, misread
from freshrank.inputs.files import Log, read_files
from freshrank.inputs.files.batches import batches
from freshrank.inputs.validation.sample import BadRecords, Report, Sample
from freshrank.kernels.columns import Array, concat, take
from freshrank.schema.events import IMPRESSION
from freshrank.schema.keys import keys_of


def sample_file(
    settings: Settings, size: int, files: tuple[Path, Path | None, Path | None], context: list[str]
) -> Sample:
    try:
        log, items, users = read_files(*files, settings, context)
    except FreshrankError as error:  # `replay` and `send` would stop here too
        bad = BadRecords(str(error), 1, str(files[0]))
        return Sample(Report(bad_reasons=[bad], problems=[bad.reason]))
    report = Report(log.records, unmapped=log.unmapped, problems=[*misread(log, items, users)])
    report.advice, report.notes = [*idle(log, items, users)], log.notes
    report.unused_columns = log.unused
    report.bad_reasons = [
        BadRecords(x.fault.reason(), x.count, log.place(x.origin)) for x in log.bad.values()
    ]
    keys = np.concatenate([keys_of(chunk["user"].to_list()) for chunk in log.chunks()])
    highest, parts, rows = np.sort(keys)[:size][-1], [], []
    for batch, numbers in batches(log, settings.feedback_delay, 0):
        parts.append(take(batch, chosen := np.flatnonzero(batch.rows["user"] <= highest)))
        rows.append(numbers[chosen][parts[-1].rows["kind"] == IMPRESSION])
    if not (log.bad or log.unmapped):  # those are counted in the whole file
        report.records = log.records * int(np.sum(keys <= highest)) // len(keys)
    sample = Sample(report, concat(parts), items, users, name=log.name, is_flat=log.is_flat)
    sample.may_be_flat = may_be_flat(log)
    sample.context, shown = {name for one in log.contexts for name in one}, np.concatenate(rows)
    sample.unused = {name: _cells(log, name, shown) if log.is_flat else None for name in log.unused}
    return sample


def _cells(log: Log, column: str, rows: Array) -> pl.Series:
    parts, start, wanted = [], 0, np.sort(rows)
    for chunk in log.cells_of(column):
        parts.append(chunk[wanted[(wanted >= start) & (wanted < start + len(chunk))] - start])
        start += len(chunk)
    return pl.Series(pl.concat(parts)).gather(wanted.searchsorted(rows))
