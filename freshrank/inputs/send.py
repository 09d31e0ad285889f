"""Send a log to Kafka, as the events that it stands for."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping

import polars as pl

from freshrank.client import Client
from freshrank.inputs.files import Log, removed_from
from freshrank.inputs.files.log import complete_log
from freshrank.inputs.files.timeline import timeline
from freshrank.inputs.mapping.columns import encoded
from freshrank.inputs.mapping.rows import messages_of
from freshrank.messages import Attributes, Impression, ItemUpdate
from freshrank.schema.calls import Message, Topic
from freshrank.schema.events import ACTION, IMPRESSION

# Flushing this often keeps the topics abreast, as live traffic would.
_MESSAGES_PER_FLUSH = 4000


def send_log(
    client: Client,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    speed: float | None = None,
    on_rows: Callable[[int], None] = lambda count: None,
) -> None:
    """An event without an id gets one from the log's content and its row, so that a second send
    adds nothing."""
    for item, attributes in items.items():
        client.item(item, attributes)
    for item in removed_from(items):
        client.remove_item(item)
    for user, attributes in users.items():
        client.user(user, attributes)
    client.flush()

    updates: list[tuple[int, Topic, Message]] = [
        (ts, "items" if isinstance(one, ItemUpdate) else "users", one)
        for ts, one in log.listing.later
    ]
    events, started = _events(log, client.settings.feedback_delay), None
    for count, (ts, topic, message) in enumerate(
        heapq.merge(updates, events, key=lambda x: x[0]), 1
    ):
        if speed:
            started = started or time.monotonic()  # once the sorting is done
            time.sleep(max(started + (ts - log.span[0]) / 1000 / speed - time.monotonic(), 0))
        client.send(topic, message)
        if isinstance(message, Impression):
            on_rows(len(message.items or [message.item]))
        if count % _MESSAGES_PER_FLUSH == 0:
            client.flush()
    client.flush()


def _events(log: Log, feedback_delay_ms: int) -> Iterator[tuple[int, Topic, Message]]:
    name = pl.format(f"{log.digest}-{{}}", "row")
    kind = pl.when(pl.col("kind") == ACTION).then("head").otherwise("kind")
    derived = (
        pl.when(pl.col("kind") == IMPRESSION).then(name).otherwise(pl.format("{}-{}", name, kind))
    )
    contexts = pl.Series(map(encoded, log.contexts))
    for stretch in map(complete_log, timeline(log, feedback_delay_ms)):
        rows = stretch.with_columns(
            record="ts",
            id=pl.col("id").fill_null(derived),
            impression=name if log.is_flat else "impression",
            context=contexts[stretch["context"]],
            own=False,
        )
        yield from messages_of(rows, log.heads)
