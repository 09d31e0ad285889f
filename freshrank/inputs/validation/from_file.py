"""A sample of a file: all the rows of some of its users, so that their events still join."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from freshrank.config.logs import LogOptions
from freshrank.errors import FreshrankError
from freshrank.inputs.files import FlatLog, read_log
from freshrank.inputs.files.log import FEEDBACK
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.opening import read_table
from freshrank.inputs.validation.sample import EVENTS, BadRecords, Sample, as_columns
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import IMPRESSION
from freshrank.schema.heads import BUILT_IN, Heads


def sample_file(
    path: Path,
    context: Sequence[str],
    options: LogOptions,
    size: int,
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Sample:
    try:
        log = read_log(path, context, options, heads, declared)
    except FreshrankError as error:  # `replay` and `send` would stop here too
        return Sample(bad=[BadRecords(str(error), 1, str(path))])
    hashes = np.concatenate([chunk["user"].hash().to_numpy() for chunk in log.chunks()])
    last = min(size, len(hashes)) - 1
    chosen = hashes <= np.partition(hashes, last)[last]
    rows = pl.concat(_chosen(log.chunks(), chosen))
    if "undo" not in rows.columns:
        rows = rows.with_columns(head=pl.lit(0, pl.Int32), undo=False)

    unused: dict[str, pl.Series | None] = dict.fromkeys(log.unused)
    labels = None
    if isinstance(log, FlatLog):
        kinds = {head.name: pl.col(FEEDBACK + head.name) > 0 for head in heads[len(BUILT_IN) :]}
        labels = rows.select("click", "dislike", **kinds)
        absent = pl.lit(None, pl.String)
        rows = rows.with_columns(kind=pl.lit(IMPRESSION, pl.Int8), id=absent, impression=absent)
        if unused:
            wanted = Mapping(options, context, heads).wanted()._replace(needs=lambda name: True)
            for column in read_table(path, wanted).columns.values():
                if column.header in unused:
                    frames = (chunk.to_frame("cell") for chunk in column.cells)
                    unused[column.header] = pl.concat(_chosen(frames, chosen))["cell"]

    indices = rows.filter(kind=IMPRESSION)["context"]
    distinct, inverse = np.unique(indices.to_numpy(), return_inverse=True)
    contexts = [log.contexts[index] for index in distinct.tolist()]
    return Sample(
        rows.select(*EVENTS),
        rows.height,
        labels,
        {name: cells.gather(inverse) for name, cells in as_columns(contexts).items()},
        unused,
    )


def _chosen(chunks: Iterable[pl.DataFrame], chosen: np.ndarray) -> Iterable[pl.DataFrame]:
    start = 0
    for chunk in chunks:
        yield chunk.filter(chosen[start : start + chunk.height])
        start += chunk.height
