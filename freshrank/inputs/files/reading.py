"""Reads a log, by whichever of the settings' descriptions is meant for it."""

from collections.abc import Sequence

import numpy as np

from freshrank.config import Settings
from freshrank.config.logs import LogOptions
from freshrank.config.mapping import TOPIC, Mapping
from freshrank.config.mapping.from_log import from_log
from freshrank.config.mapping.from_sources import SECTIONS, from_sources
from freshrank.config.mapping.paths import parse_path
from freshrank.config.mapping.presets import preset_named
from freshrank.errors import FreshrankError
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.log import Log
from freshrank.inputs.files.opening import File
from freshrank.inputs.mapping.faults import quoted
from freshrank.inputs.mapping.numbers import Number
from freshrank.inputs.mapping.reader import Reader
from freshrank.inputs.mapping.rows import Mapped
from freshrank.streams.kafka.names import Topics


def read_log(
    source: Source,
    settings: Settings | None = None,
    context: Sequence[str] = (),
    numbers: Sequence[Number] = (),
) -> Log:
    """`context` names columns to use beside those called `context.*`.

    `numbers` are read for `Log.numbers`.
    """
    for path in (*context, *(path for one in numbers for path in one.paths)):
        try:
            parse_path(path)
        except ValueError as error:
            raise FreshrankError(str(error)) from None
    settings = settings or Settings.model_construct()
    file = File(source, "the log", settings.registry)
    mapping, note = _choose(file, settings, context)
    log = Log(file, mapping, settings, numbers)
    log.listing.settle()
    _refuse_useless(log, settings.log, numbers)
    log.notes += [f"{log.name} is read as {note}."] if note else []
    if log.unmapped and not mapping.columns:
        log.notes.append(
            f"{log.name}: {log.unmapped:,} of its {log.records:,} records are of no mapped kind."
        )
    log.unused = log.unused if mapping.is_tabular else []
    return log


def _refuse_useless(log: Log, options: LogOptions, numbers: Sequence[Number]) -> None:
    if not log.records:
        raise FreshrankError(f"{log.name} has no rows; give a log with a row for each impression")
    if not log.counts.shown:
        hint = " ".join(log.misfits) or _where_impressions_may_be(log, options)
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


def _where_impressions_may_be(log: Log, options: LogOptions) -> str:
    preset = preset_named(options.format)
    path = options.columns.get("type", preset.words or "type")
    words = next(log.cells_of(path)).drop_nulls().value_counts(sort=True).to_series()
    if not preset.words or words.is_empty():
        return "Put them in one file with their clicks and dislikes."
    is_worded = preset.words in preset.sources.get("impressions", {}).get("when", {})
    how = "" if is_worded else ", and use --column, not --format"
    return (
        f"Its {path} is {', '.join(map(quoted, words[:8]))}. If one of these is an item being "
        f"shown, say --type WORD=impression{how}."
    )


def try_on_opening(file: File, mapping: Mapping, settings: Settings) -> Mapped | None:
    """What a mapping makes of the file's first records. None if it lacks a column or a header."""
    try:
        batch = next(file.batches(mapping))
    except FreshrankError:
        return None
    if not batch.size or any(batch.find(paths) is None for _, paths in mapping.columns):
        return None
    return Reader(mapping, settings).read(batch)


def _choose(file: File, settings: Settings, context: Sequence[str]) -> tuple[Mapping, str]:
    """`[log]` has the first say, and `[sources]` reads what that cannot. Then what the file is
    read as, if the user could have expected otherwise."""
    options, live = settings.log, settings.mapping
    is_live_format = options.format == settings.sources.preset is not None
    if options.format == "sources" or (is_live_format and not options.columns | options.types):
        if not live.has("impressions"):
            raise FreshrankError("--format sources needs [sources.impressions] in the settings")
        return live._replace(header=options.header or live.header), ""
    may_be_live = live.has("impressions") and not options.format
    plain, topics = from_log(options, settings.heads, (), context), set[str]()
    try:
        opening = next(file.batches(plain))
        plain = from_log(options, settings.heads, opening.headers, context)
        topics = set(opening.cells((TOPIC,)).unique())
    except FreshrankError:
        if not may_be_live:
            raise
    if may_be_live and not live.columns:
        as_log, as_dump = (try_on_opening(file, one, settings) for one in (plain, live))
        is_dump = as_dump is not None and as_dump.rows.height > as_dump.refused.height
        if as_log and not as_log.faults:
            return plain, "a plain log; for [sources], add --format sources" if is_dump else ""
        if is_dump or not (as_log or options.columns):
            return live, "[sources] describes your topics"
    elif not may_be_live and not options.format:
        names = vars(Topics.under(settings.prefix))
        native = from_sources({key: {"topic": names[key]} for key in SECTIONS}, settings.heads)
        if topics and topics.issubset(native.topics):
            as_log = try_on_opening(file, plain, settings)
            if not as_log or as_log.faults:
                return native, "a dump of freshrank's own topics"
    return plain, ""
