"""`freshrank run`."""

import gc
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.config import load_settings
from freshrank.errors import FreshrankError


def run(
    kafka: options.Kafka = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="This process's own folder for state.")
    ] = None,
    role: Annotated[
        str | None, Option(metavar="all|worker|trainer", help="What to run. [default: all]")
    ] = None,
    checkpoints: Annotated[
        str | None,
        Option(metavar="DIR|URL", help="Where trainers keep checkpoints. [default: under --state]"),
    ] = None,
    model: options.Model = None,
    window: options.Window = None,
    device: options.Device = None,
    prefix: options.Prefix = None,
) -> None:
    """Learn from Kafka and publish scores, until stopped."""
    settings = load_settings(
        kafka=kafka,
        state=state,
        role=role,
        checkpoints=checkpoints,
        model=model,
        window=window,
        device=device,
        prefix=prefix,
    )
    if settings.state is None:
        raise FreshrankError("run needs a folder for its state; give one with --state DIR")
    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("freshrank").setLevel(logging.INFO)
    # These log every retry, and every record of an abandoned transaction. The roles say it once.
    for noisy in ("aiokafka", "asyncio", "kafka"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)

    for number in (signal.SIGINT, signal.SIGTERM):  # until the roles start, nothing needs saving
        signal.signal(number, lambda *_: sys.exit(0))

    from freshrank.runtime.allocator import share_one_heap

    share_one_heap()
    gc.disable()  # importing makes many objects, and they all stay
    from freshrank.streams.app import run as run_app

    gc.freeze()
    gc.enable()
    run_app(settings, settings.state)
