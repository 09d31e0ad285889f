"""The `freshrank` command. Each command imports what it needs, so the light ones start fast."""

import os
import sys

import typer

from freshrank.cli import (
    broker,
    compile,
    demo,
    evaluate,
    feed,
    init,
    operate,
    replay,
    run,
    scores,
    send,
    status,
    validate,
)
from freshrank.cli.common import before_any_command, with_config
from freshrank.cli.output import printable
from freshrank.errors import FreshrankError

app = typer.Typer(
    help="Kafka events in, a model that never stops learning, fresh rankings out.",
    callback=before_any_command,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    init.init,
    validate.validate,
    replay.replay,
    evaluate.evaluate,
    broker.broker,
    compile.compile,
    run.run,
    send.send,
    feed.feed,
    scores.scores,
    status.status,
    operate.pause,
    operate.resume,
    operate.rollback,
    operate.promote,
    operate.forget,
):
    app.command()(with_config(command))


def main() -> None:
    if os.name != "posix":
        sys.exit("freshrank: it runs on Linux and macOS; on Windows, use WSL or the image")
    try:
        app(prog_name="freshrank")
    except (FreshrankError, OSError) as error:
        lines = map(printable, str(error).splitlines())
        sys.exit("freshrank: " + "\n".join(lines))
