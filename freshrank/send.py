"""Send a flat log to Kafka, as the events that it stands for."""

import time
from collections.abc import Callable, Mapping

from freshrank.client import Client
from freshrank.events import CLICK, IMPRESSION
from freshrank.logs import FlatLog
from freshrank.logs.timeline import timeline
from freshrank.messages import Attributes
from freshrank.models.base import NO_POSITION

# Flushing this often keeps the three topics abreast, as live traffic would.
_EVENTS_PER_FLUSH = 4000


def send_log(
    client: Client,
    log: FlatLog,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    speed: float | None = None,
    on_rows: Callable[[int], None] = lambda count: None,
) -> None:
    """An event's id comes from the log's content and the row, so a second send adds nothing."""
    for item, attributes in items.items():
        client.item(item, attributes)
    for user, attributes in users.items():
        client.user(user, attributes)
    client.flush()

    events, started = timeline(log, client.settings.feedback_delay), time.monotonic()
    for start in range(0, len(events.ts), _EVENTS_PER_FLUSH):
        times, kinds, rows = (column[start : start + _EVENTS_PER_FLUSH] for column in events)
        cells = log.rows[rows].select("user", "item", "position", "context").iter_rows()
        for ts, kind, row, (user, item, position, context) in zip(
            times.tolist(), kinds.tolist(), rows.tolist(), cells, strict=True
        ):
            if speed:
                time.sleep(max(started + (ts - events.ts[0]) / 1000 / speed - time.monotonic(), 0))
            name = f"{log.digest}-{row}"
            if kind == IMPRESSION:
                client.impression(
                    user,
                    item,
                    ts=ts,
                    id=name,
                    context=log.contexts[context] or None,
                    position=None if position == NO_POSITION else position,
                )
                on_rows(1)
            else:
                react = client.click if kind == CLICK else client.dislike
                react(user, item, ts=ts, id=f"{name}-{kind}", impression=name)
        client.flush()
