"""Signs that a valid log, or its attributes, were not read as their author meant.

Each is a sentence or two that begins with the name of its file.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import msgspec
import numpy as np

from freshrank.core.fit.findings import Coverage, Fit
from freshrank.core.fit.lookalikes import SAMPLE, Side, lookalikes
from freshrank.inputs.files import Log, removed_from
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes, ItemUpdate
from freshrank.schema.attribute_columns import AttributeColumns, as_dicts
from freshrank.schema.events import Events

Described = Mapping[str, Attributes]
_LEAST_ROWS = 100  # to doubt that they were all shown in one second


def doubts(log: Log, items: Described, users: Described) -> Iterator[str]:
    """All that can be said before the log is joined."""
    if log.unused:
        yield (
            f"{log.name}: Unused columns: {', '.join(log.unused)}. Name one with --context only "
            "if it is known before the item is shown; declare feedback as [feedback.NAME]."
        )
    yield from log.notes
    yield from (f"{log.describe(one)}. Such a record is skipped." for one in log.bad.values())
    shown, clicks, _ = log.counts
    yield from _in(log.name, one_sided(shown, clicks, may_be_flat=may_be_flat(log)))
    yield from _in(log.name, absent(log.actions))
    yield from idle(log, items, users)
    yield from misread(log, items, users)


def idle(log: Log, items: Described, users: Described) -> Iterator[str]:
    """What teaches nothing, though it may be meant."""
    if log.counts.shown >= _LEAST_ROWS and log.span[1] - log.span[0] < 1000:
        yield (
            f"{log.name}: All its times lie within a second, so no row is predicted from earlier "
            "ones. If they are days, as a spreadsheet numbers them, write them as ISO 8601."
        )
    for side, given in (("item", items), ("user", users)):
        if given and not any(given.values()):
            yield f"{_name(given, log.name)}: It lists {side}s, but none has an attribute."


def may_be_flat(log: Log) -> bool:
    """Whether it is read as events, though one of its columns could hold the labels."""
    return log.mapping.is_tabular and not log.is_flat


def all_removed(is_removed: Mapping[str, bool]) -> Iterator[str]:
    """Given each item as its last record leaves it. One alone may be meant, as an amendment."""
    if len(is_removed) > 1 and all(is_removed.values()):
        yield (
            f"All {len(is_removed):,} items are removed, so no list would hold them. Check what "
            "`removed` is true for."
        )


def one_sided(shown: int, clicks: int, *, may_be_flat: bool) -> Iterator[str]:
    """Labels that are all alike teach nothing."""
    if not clicks:
        remedy = " If a column holds the labels, name it with --column click=NAME." * may_be_flat
        yield f"There are no clicks, so the model would learn that nobody clicks.{remedy}"
    elif clicks >= shown:
        yield (
            "There are no negatives: every shown item is clicked. Add the impressions that were "
            "not, or take only some of the rows as clicks."
        )


def absent(counts: Mapping[str, int]) -> Iterator[str]:
    for kind, count in counts.items():
        if not count:
            yield f"The kind {kind} is declared, but there is none of it."


def misread(log: Log, items: Described, users: Described) -> Iterator[str]:
    """What their readers found, and the fields that look like what they are not read as."""
    yield from log.misfits
    contexts = [log.contexts[row] for row in _spread(len(log.contexts))]
    yield from _in(log.name, lookalikes("context", contexts, log.declared))
    yield from _in(log.name, lookalikes("feature", _features(log), log.declared))
    is_removed = dict.fromkeys(items, False) | dict.fromkeys(removed_from(items), True)
    is_removed |= {str(x.item): x.removed for _, x in log.listing.later if type(x) is ItemUpdate}
    yield from _in(_name(items, log.name), all_removed(is_removed))
    sides: list[tuple[Side, Described]] = [("item", items), ("user", users)]
    for side, given in sides:
        yield from getattr(given, "warnings", ())
        yield from _in(_name(given, log.name), lookalikes(side, _sample(given), log.declared))


def unmet(
    fit: Fit, name: str, items: Described, users: Described, events: Events | None = None
) -> Iterator[str]:
    """Attributes and feedback that have not met the impressions.

    `name` is the log's, if it is a file. `events` may hold an example.
    """
    yield from _in(_name(items, name), fit.items.beside(_having(items)).misfits("item"))
    yield from _in(_name(users, name), fit.users.beside(_having(users)).misfits("user"))
    yield from _in(name, fit.feedback.misfits(events=events))
    yield from _in(name, fit.naming.misfits())


def unmatched(log: Log, items: Described, users: Described) -> Iterator[str]:
    """As `unmet`, by its first rows, for a log that is not joined here."""
    rows = next(log.chunks())
    fit = Fit(coverage(rows["item"], items), coverage(rows["user"], users))
    return unmet(fit, log.name, items, users)


def coverage(ids: Iterable[str], described: Described) -> Coverage:
    """An item that has been removed since did match."""
    counts, removed = Counter(ids), removed_from(described)
    missing = [name for name in counts if not described.get(name) and name not in removed]
    having = counts.total() - sum(map(counts.__getitem__, missing))
    return Coverage(counts.total(), having, missing=missing[0] if missing else "")


def _having(described: Described) -> Iterator[str]:
    yield from (name for name, attributes in described.items() if attributes)


def _features(log: Log) -> list[Attributes]:
    """Of some of its first shown items."""
    if "features" not in (rows := next(log.events(0))).columns:
        return []
    texts = rows["features"].drop_nulls()
    return list(map(msgspec.json.decode, texts[_spread(len(texts))]))


def _in(name: str, found: Iterable[object]) -> Iterator[str]:
    return (f"{name}: {one}" if name else str(one) for one in found)


def _sample(described: Described) -> list[Attributes]:
    if (
        isinstance(described, AttributeColumns) and described.fields
    ):  # which need not make a dict of every row
        return as_dicts(described.fields, _spread(len(described)))
    return list(islice(described.values(), 0, None, len(described) // SAMPLE + 1))


def _spread(count: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(count, min(count, SAMPLE), replace=False))


def _name(source: object, otherwise: str) -> str:
    return getattr(source, "name", "") or otherwise
