"""`freshrank send`."""

from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import counts, out, progress_bar, warn
from freshrank.config import load_settings
from freshrank.errors import FreshrankError


def send(
    log: options.Log,
    kafka: options.Kafka = None,
    items: options.Items = None,
    users: options.Users = None,
    context: options.Context = None,
    file_format: options.Format = None,
    column: options.Column = None,
    types: options.Type = None,
    header: options.Header = None,
    feedback_delay: options.FeedbackDelay = None,
    speed: Annotated[
        float | None,
        Option(metavar="N", help="Send at N times the log's own pace. [default: full speed]"),
    ] = None,
    prefix: options.Prefix = None,
) -> None:
    """Send a log to Kafka as impressions and feedback."""
    from freshrank.client import Client
    from freshrank.inputs.doubts import doubts, unmatched
    from freshrank.inputs.files import read_files
    from freshrank.inputs.send import send_log

    mapped = options.log_flags(file_format, column, types, header)
    settings = load_settings(kafka=kafka, feedback_delay=feedback_delay, prefix=prefix, log=mapped)
    if speed is not None and not speed > 0:
        raise FreshrankError(f"--speed must be above 0, not {speed}")
    files = read_files(log, items, users, settings, options.split_commas(context))
    warn([*doubts(*files), *unmatched(*files)])
    shown, clicks, dislikes = files.log.counts
    with Client(settings) as client, progress_bar() as bar:
        task = bar.add_task("Sending", total=shown)
        send_log(client, *files, speed=speed, on_rows=lambda count: bar.advance(task, count))
    out.print(
        f"Sent {shown:,} impressions, {clicks:,} clicks and {dislikes:,} dislikes, after "
        f"{len(files.items):,} items and {len(files.users):,} users.",
        soft_wrap=True,
    )
    if files.log.actions:
        out.print(f"On `actions`: {counts(files.log.actions)}.", soft_wrap=True)
