"""`freshrank broker`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from freshrank.cli.output import notes


def broker(
    port: Annotated[int, Option(help="On 127.0.0.1.")] = 9092,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where the topics are kept. [default: .freshrank/broker-PORT]"),
    ] = None,
) -> None:
    """Run a local Apache Kafka, in the foreground."""
    from freshrank.localkafka.broker import Broker
    from freshrank.localkafka.jars import check_tools, jar_folder

    if not jar_folder().is_dir():
        check_tools()
        notes.print(f"Fetching Apache Kafka with Maven, once, into {jar_folder()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = data or Path(".freshrank", f"broker-{port}")
    with suppress(KeyboardInterrupt), Broker(folder, port) as running:
        print(f"Kafka is ready at {running.address}, with its data in {running.data}", flush=True)
        running.wait()
