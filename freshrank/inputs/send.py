"""Send a log to Kafka, as the events that it stands for."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

import polars as pl

from freshrank.client import Client
from freshrank.inputs.files import FlatLog, Log
from freshrank.inputs.files.features import entry_of
from freshrank.inputs.files.log import with_text_ids
from freshrank.inputs.files.timeline import timeline
from freshrank.messages import Attributes, Entry, Impression
from freshrank.schema.events import ACTION, IMPRESSION, kind_and_key
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Head

# Flushing this often keeps the topics abreast, as live traffic would.
_MESSAGES_PER_FLUSH = 4000


class _Event(NamedTuple):
    ts: int
    kind: int
    user: str
    item: str
    id: str
    impression: str | None
    position: int
    context: int
    slate: int
    head: int
    value: float
    undo: bool
    features: str | None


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
    for user, attributes in users.items():
        client.user(user, attributes)
    client.flush()

    events, started = _events(log, client.settings.feedback_delay), None
    heads = {kind_and_key(head): head for head in log.heads}
    for count, event in enumerate(events, 1):
        if speed:
            due = (event.ts - log.span[0]) / 1000 / speed
            started = started or time.monotonic()  # once the sorting is done
            time.sleep(max(started + due - time.monotonic(), 0))
        if event.kind == IMPRESSION:
            shown = event, *islice(events, event.slate - 1)
            slate = [entry_of(one.item, one.features) for one in shown]
            client.show(_impression(event, slate, log.contexts[event.context]))
            on_rows(len(slate))
        else:
            _send_feedback(client, event, heads[event.kind, event.head])
        if count % _MESSAGES_PER_FLUSH == 0:
            client.flush()
    client.flush()


def _send_feedback(client: Client, event: _Event, head: Head) -> None:
    send: Callable[..., None] = client.click if head == BUILT_IN[CLICK_HEAD] else client.dislike
    if event.kind == ACTION or event.undo:
        value = event.value if head.numeric and not event.undo else None
        send = partial(client.action, type=head.name, value=value, undo=event.undo)
    send(event.user, event.item, ts=event.ts, id=event.id, impression=event.impression)


def _events(log: Log, feedback_delay_ms: int) -> Iterator[_Event]:
    is_shown = pl.col("kind") == IMPRESSION
    name = pl.format(f"{log.digest}-{{}}", "row")
    kind = pl.when(pl.col("kind") == ACTION).then("head").otherwise("kind")
    derived = pl.when(is_shown).then(name).otherwise(pl.format("{}-{}", name, kind))
    for stretch in map(with_text_ids, timeline(log, feedback_delay_ms)):
        if "head" not in stretch.columns:
            stretch = stretch.with_columns(head=0, value=0.0, undo=False)
        if "features" not in stretch.columns:
            stretch = stretch.with_columns(features=None)
        if isinstance(log, FlatLog):
            stretch = stretch.with_columns(id=derived, impression=name, slate=1)
        else:
            stretch = stretch.with_columns(pl.col("id").fill_null(derived))
        yield from map(_Event._make, stretch.select(_Event._fields).iter_rows())


def _impression(first: _Event, slate: list[Entry], context: Attributes) -> Impression:
    """A lone item goes as `item`, since in a list it would have a position that the log lacks."""
    is_list = len(slate) > 1 or first.features is not None
    return Impression(
        first.user,
        items=slate if is_list else None,
        item=None if is_list else first.item,
        position=None if first.position == NO_POSITION else first.position,
        ts=first.ts,
        id=first.id,
        context=context or None,
    )
