"""`freshrank validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from freshrank.cli import options
from freshrank.cli.output import counts, figure, print_json, printable, with_attributes
from freshrank.config import Settings, load_settings
from freshrank.errors import FreshrankError

if TYPE_CHECKING:
    from freshrank.inputs.validation.sample import Report


def validate(
    log: Annotated[
        Path | None, Argument(help="A file to check instead of the topics.", metavar="[LOG]")
    ] = None,
    items: options.Items = None,
    users: options.Users = None,
    kafka: options.Kafka = None,
    sample: Annotated[
        int, Option(metavar="N", min=1, help="About how many records to look at.")
    ] = 100_000,
    window: options.Window = None,
    context: options.Context = None,
    file_format: options.Format = None,
    column: options.Column = None,
    types: options.Type = None,
    header: options.Header = None,
    as_json: options.Json = False,
    prefix: options.Prefix = None,
) -> None:
    """Check a sample of the topics, or of a file. Nothing is created or committed."""
    from freshrank.inputs.validation.report import examine

    mapped = options.log_flags(file_format, column, types, header)
    settings = load_settings(kafka=kafka, window=window, prefix=prefix, log=mapped)
    if log:
        from freshrank.inputs.validation.from_file import sample_file

        found = sample_file(settings, sample, (log, items, users), options.split_commas(context))
    elif mapped or context or items or users:
        raise FreshrankError("those flags describe a file; topics are mapped under [sources]")
    else:
        from freshrank.inputs.validation.from_topics import sample_topics

        found = sample_topics(settings, sample)
    report = examine(found, settings)
    if as_json:
        print_json(report)
    elif not report.records and report.bad_reasons:  # the file could not be read
        raise FreshrankError(report.bad_reasons[0].reason)
    else:
        _print(report, settings)
    if report.problems:
        raise Exit(1)


def _print(report: "Report", settings: Settings) -> None:
    kinds = {name: getattr(report, name) for name in ("impressions", "clicks", "dislikes")}
    kinds |= report.actions | {"undos": report.undos}
    copies = {"resends": report.resends, "without an id": report.duplicates_without_id}
    lines = [
        ("sampled", f"{report.records:,} records"),
        ("found", counts(kinds | {"of no mapped kind": report.unmapped})),
    ]
    if report.impressions:
        shares = report.items_with_attributes, report.users_with_attributes
        lines.append(("attributes", with_attributes(*shares)))
    if report.join_rate is not None:
        lines.append(("join rate", f"{report.join_rate:.1%} of the feedback meets its impression"))
    if report.click_delay_ms:
        delays = (f"{name} {ms / 1000:,.1f} s" for name, ms in report.click_delay_ms.items())
        within = f"{settings.window} holds {figure(report.within_window, '.1%')} of the clicks"
        advised = report.suggested_window
        advised = f'suggested: window = "{advised}"' if advised else "too few to suggest another"
        lines += ("click delay", ", ".join(delays)), ("window", f"{within}; {advised}")
    lines += ("duplicates", counts(copies)), ("bad records", f"{report.bad_records:,}")
    lines += (("", f"{b.count:,} x {b.reason} (first: {b.first})") for b in report.bad_reasons)
    if report.rekeying is not None:
        reasons = " and ".join(report.rekeying)
        lines.append(("re-keying", f"automatic, since {reasons}" if reasons else "not needed"))
    for leak in report.leaks:
        lines.append(
            ("leak?", f"{leak.name} ({'context' if leak.used else 'unused'}): {leak.evidence}")
        )
    if report.unused_columns:
        lines.append(("unused", ", ".join(report.unused_columns)))
    lines += (("note", text) for text in report.notes)
    lines += (("advice", text) for text in report.advice)
    lines += (("problem", text) for text in report.problems)
    for name, value in lines:
        print(f"{name:13}{printable(value)}")
    doubtful = report.advice, report.bad_records, [leak for leak in report.leaks if leak.used]
    if not report.problems and not any(doubtful):
        print("Nothing stands in the way of learning.")
