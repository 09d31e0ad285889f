"""Reads a log, by whichever of the settings' descriptions is meant for it."""

from collections.abc import Sequence

import numpy as np

from freshrank.config import Settings
from freshrank.config.mapping import TOPIC, Mapping
from freshrank.config.mapping.from_log import from_log
from freshrank.config.mapping.from_sources import SECTIONS, from_sources
from freshrank.config.mapping.paths import parse_path
from freshrank.errors import FreshrankError
from freshrank.inputs.files.dumps import guess_topics
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.opening import File
from freshrank.inputs.mapping.numbers import Number
from freshrank.inputs.mapping.reader import Reader
from freshrank.inputs.mapping.rows import Mapped
from freshrank.inputs.mapping.tally import Tally
from freshrank.streams.kafka.names import Topics


def read_log(
    source: Source,
    settings: Settings | None = None,
    context: Sequence[str] = (),
    numbers: Sequence[Number] = (),
) -> Log:
    """`context` names columns to use beside those called `context.*`.

    `numbers` are read for `Log.numbers`, and change nothing that is learned.
    """
    for path in (path for one in numbers for path in one.paths):
        try:
            parse_path(path)
        except ValueError as error:
            raise FreshrankError(str(error)) from None
    settings = settings or Settings.model_construct()
    file = File(source, "the log", settings.registry)
    mapping, notes = _choose(file, settings, context)
    log = Log(file, mapping, settings, numbers)
    log.notes = notes
    if not log.records:
        raise FreshrankError(f"{log.name} has no rows; give a log with a row for each impression")
    if not log.counts.shown:
        hint = " ".join(log.misfits) or "Put them in one file with their clicks and dislikes."
        carried = "If a click's row lists what was shown, name that with --column items=NAME."
        raise FreshrankError(f"{log.name} has no impressions. {hint} {carried}")
    for one in numbers:
        if one.may_be_empty and np.isnan(log.numbers(one.name)).all():
            raise FreshrankError(
                f"{log.name}: {one.paths[0]} is empty for every shown item; {one.form} ({one.name})"
            )
    feedback = log.size - log.counts.shown - len(log.listing.later)
    if 2 * log.ids["impression"] > feedback and not log.ids["id"]:
        raise FreshrankError(
            f"{log.name}: its feedback names impressions, but no impression has an id, so none "
            "would be learned. Map that with --column id=NAME. If the column `impression` lists "
            "what was shown, use --column items=impression, or --format personalize"
        )
    log.listing.later.sort(key=lambda update: update[0])
    if log.unmapped and not log.mapping.columns:
        log.notes.append(
            f"{log.name}: {log.unmapped:,} of its {log.records:,} records are of no mapped kind."
        )
    log.unused = log.unused if mapping.is_tabular else []
    return log


def try_on_opening(file: File, mapping: Mapping, settings: Settings) -> Mapped | None:
    """What a mapping makes of the file's first records. None if it lacks a column or a header."""
    try:
        batch = next(file.batches(mapping))
    except FreshrankError:
        return None
    if not batch.size or any(batch.find(paths) is None for _, paths in mapping.columns):
        return None
    guess_topics(batch, mapping)
    return Reader(mapping, settings.heads, settings.declared, Tally()).read(batch)


def _native(file: File, plain: Mapping, settings: Settings) -> Mapping | None:
    """How to read a dump whose records name the deployment's own topics, and is no plain log."""
    names = vars(Topics.under(settings.prefix))
    native = from_sources({key: {"topic": names[key]} for key in SECTIONS}, settings.heads)
    topics = set(next(file.batches(plain)).cells((TOPIC,)))
    if not topics or not topics.issubset(native.topics):
        return None
    as_log = try_on_opening(file, plain, settings)
    return None if as_log and not as_log.faults else native


def _choose(file: File, settings: Settings, context: Sequence[str]) -> tuple[Mapping, list[str]]:
    """`[log]` has the first say, and `[sources]` reads what that cannot."""
    options, live = settings.log, settings.mapping
    is_live_format = options.format == settings.sources.preset is not None
    if options.format == "sources" or (is_live_format and not options.columns | options.types):
        if not live.has("impressions"):
            raise FreshrankError("--format sources needs [sources.impressions] in the settings")
        return live._replace(header=options.header or live.header), []
    unsure = from_log(options, settings.heads, (), context)
    try:
        headers = next(file.batches(unsure)).headers
        own = from_log(options, settings.heads, headers, context)
    except FreshrankError:
        if not live.has("impressions") or options.format:
            raise
        own = unsure
    is_unmapped = not options.format and not live.has("impressions")
    if is_unmapped and TOPIC in headers and (native := _native(file, own, settings)):
        return native, [f"{file.name} is read as a dump of freshrank's own topics."]
    if options.format or not live.has("impressions") or live.columns:
        return own, []
    as_log, as_dump = (try_on_opening(file, one, settings) for one in (own, live))
    is_dump = as_dump is not None and as_dump.rows.height > as_dump.refused.height
    if (as_log and not as_log.faults) or not (is_dump or (not as_log and not options.columns)):
        hint = f"{file.name} is read as a plain log; for [sources], add --format sources."
        return own, [hint] if is_dump else []
    return live, [f"{file.name} is read as [sources] describes your topics."]
