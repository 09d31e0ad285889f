"""`freshrank feed`."""

import signal
from contextlib import suppress
from typing import Annotated

from typer import Option

from freshrank.cli import options
from freshrank.config import load_settings


def feed(
    kafka: options.Kafka = None,
    visitors: Annotated[int, Option(min=1, max=300, help="In each round of 0.6 s.")] = 20,
    seed: options.Seed = None,
    prefix: options.Prefix = None,
) -> None:
    """Send the demo's simulated users to a running deployment, until stopped."""
    settings = load_settings(kafka=kafka, seed=seed, prefix=prefix)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from freshrank.demo.over_kafka import feed_endlessly

        for shown, clicks, dislikes, *_ in feed_endlessly(settings, visitors):
            print(f"{shown:,} items shown, {clicks:,} clicks, {dislikes:,} dislikes", flush=True)
