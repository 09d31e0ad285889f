"""Signs that a valid log was not read as its author meant."""

from collections.abc import Iterable, Iterator

import polars as pl

from freshrank.inputs.files.event_log import EventLog
from freshrank.inputs.files.log import Log


def doubts(log: Log, items: Iterable[str], users: Iterable[str]) -> Iterator[str]:
    """A sentence or two for each. `items` and `users` are the ids that have attributes."""
    if log.unused:
        yield (
            f"Unused columns: {', '.join(log.unused)}. Name one with --context only "
            "if it is known before the item is shown; declare feedback as [feedback.NAME]."
        )
    if isinstance(log, EventLog) and not log.counts.clicks:
        yield (
            "This was read as an event log, and no row is a click. If a column holds the labels, "
            "name it with --column click=NAME."
        )
    if absent := [name for name, count in log.actions.items() if not count]:
        yield f"The log has no feedback of these declared kinds: {', '.join(absent)}."
    for key, ids in (("item", items), ("user", users)):
        described = set(ids)
        logged = (chunk.unique().cast(pl.String).to_list() for chunk in log.columns[key])
        if described and all(map(described.isdisjoint, logged)):
            yield (
                f"No {key} of the log is in the table of {key}s, so none gains attributes from it. "
                "Check that both write their ids alike."
            )
