"""`freshrank send`."""

from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.cli.output import out, progress_bar
from freshrank.config import load_settings
from freshrank.errors import FreshrankError


def send(
    log: options.Log,
    kafka: options.Kafka = None,
    items: options.Items = None,
    users: options.Users = None,
    context: options.Context = None,
    feedback_delay: options.FeedbackDelay = None,
    speed: Annotated[
        float | None,
        Option(metavar="N", help="Send at N times the log's own pace. [default: full speed]"),
    ] = None,
    prefix: options.Prefix = None,
) -> None:
    """Send a log to Kafka as impressions, clicks and dislikes."""
    from freshrank.cli.files import read_files
    from freshrank.client import Client
    from freshrank.send import send_log

    settings = load_settings(kafka=kafka, feedback_delay=feedback_delay, prefix=prefix)
    if speed is not None and not speed > 0:
        raise FreshrankError(f"--speed must be above 0, not {speed}")
    files = read_files(log, items, users, context)
    rows = files.log.rows
    with Client(settings) as client, progress_bar() as bar:
        task = bar.add_task("Sending", total=rows.height)
        send_log(client, *files, speed=speed, on_rows=lambda count: bar.advance(task, count))
    out.print(
        f"Sent {rows.height:,} impressions, {rows['click'].sum():,} clicks and "
        f"{rows['dislike'].sum():,} dislikes, after {len(files.items):,} items and "
        f"{len(files.users):,} users.",
        soft_wrap=True,
    )
