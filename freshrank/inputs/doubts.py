"""Signs that a valid log, or its attributes, were not read as their author meant.

Each is a sentence or two that begins with the name of its file.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from freshrank.core.fit.findings import Coverage, Fit, Owner
from freshrank.core.fit.lookalikes import SAMPLE, Side, lookalikes
from freshrank.inputs.files import FlatLog, Log
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes
from freshrank.schema.attribute_columns import AttributeColumns, as_dicts
from freshrank.schema.events import Events

Described = Mapping[str, Attributes]


def doubts(log: Log, items: Described, users: Described) -> Iterator[str]:
    """All that can be said before the log is joined."""
    name = _name(log, "the log")
    if log.unused:
        yield (
            f"{name}: Unused columns: {', '.join(log.unused)}. Name one with --context only "
            "if it is known before the item is shown; declare feedback as [feedback.NAME]."
        )
    counts = {"click": log.counts.clicks, **log.actions}
    for doubt in (
        *one_sided(log.counts.shown, log.counts.clicks, isinstance(log, FlatLog)),
        *absent(counts),
    ):
        yield f"{name}: {doubt}"
    yield from misread(log, items, users)


def one_sided(shown: int, clicks: int, is_flat: bool) -> Iterator[str]:
    """Labels that are all alike teach nothing."""
    if not clicks:
        yield "There are no clicks, so the model would learn that nobody clicks." + (
            "" if is_flat else " If a column holds the labels, name it with --column click=NAME."
        )
    elif clicks >= shown:
        yield (
            "There are no negatives: every shown item is clicked. Add the impressions that were "
            "not, or take only some of the rows as clicks."
        )


def absent(counts: Mapping[str, int]) -> Iterator[str]:
    for kind, count in counts.items():
        if not count and kind != "click":
            yield f"The kind {kind} is declared, but there is none of it."


def misread(log: Log, items: Described, users: Described) -> Iterator[str]:
    """What their readers found, and the fields that look like what they are not read as."""
    yield from getattr(log, "misfits", ())
    samples: list[tuple[Side, object, list[Attributes]]] = [
        ("context", log, [log.contexts[row] for row in _spread(len(log.contexts))]),
        ("item", items, _sample(items)),
        ("user", users, _sample(users)),
    ]
    for side, source, records in samples:
        yield from getattr(source, "warnings", ())
        for found in lookalikes(side, records, log.declared):
            yield f"{_name(source, _name(log, 'the log'))}: {found}"


def unmet(
    fit: Fit, log: Log, items: Described, users: Described, events: Events | None = None
) -> Iterator[str]:
    """Attributes and feedback that have not met the impressions. `events` may hold an example."""
    sides: list[tuple[Owner, Coverage, Described]]
    sides = [("item", fit.items, items), ("user", fit.users, users)]
    for owner, coverage, given in sides:
        for misfit in coverage.beside(given).misfits(owner):
            yield f"{_name(given, _name(log, 'the log'))}: {misfit}"
    for misfit in fit.feedback.misfits(events=events):
        yield f"{_name(log, 'the log')}: {misfit}"


def unmatched(log: Log, items: Described, users: Described) -> Iterator[str]:
    """As `unmet`, by its first rows, for a log that is not joined here."""
    rows, sides = next(log.chunks()), []
    for ids, given in ((rows["item"], items), (rows["user"], users)):
        missing = ids.filter(~ids.is_in(list(given))) if given else ids
        sides.append(Coverage(len(ids), len(ids) - len(missing), missing=next(iter(missing), "")))
    return unmet(Fit(sides[0], sides[1]), log, items, users)


def _sample(described: Described) -> list[Attributes]:
    if isinstance(described, AttributeColumns):  # which need not make a dict of every row
        return as_dicts(described.fields, _spread(len(described)))
    return list(islice(described.values(), 0, None, len(described) // SAMPLE + 1))


def _spread(count: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(count, min(count, SAMPLE), replace=False))


def _name(source: object, otherwise: str) -> str:
    return getattr(source, "name", "") or otherwise
