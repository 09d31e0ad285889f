"""A bounded log of the times at which items were shown, or clicked, sorted by item and then time.

So a look-up is a binary search, and can be made as of any time. An entry may stand for several
showings, and then has the time of the last: no look-up ever counts one that was still to come.
"""

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import copy, inlined, routine
from freshrank.state.users.record import COUNT_BITS, SPARE_SIGHTINGS

KEPT_APART = 4  # showings of one item, for the sake of impressions that arrive out of order
_MAX_COUNT = (1 << COUNT_BITS) - 1


@inlined
def time_of(entry: Record) -> int:
    return int(entry.stamp >> COUNT_BITS)


@inlined
def count_of(entry: Record) -> int:
    return int(entry.stamp & _MAX_COUNT)


@routine
def span(log: Array, size: int, item: int, through: int) -> tuple[int, int]:
    """Where the item's entries up to that time start and stop."""
    start = 0
    rest = size
    while rest > 1:  # it takes no branch that depends on the keys
        half = rest // 2
        start += half * (log[start + half - 1].item < item)
        rest -= half
    start += rest > 0 and log[start].item < item
    stop = start
    while stop < size and log[stop].item == item and time_of(log[stop]) <= through:
        stop += 1
    return start, stop


@routine
def add(log: Array, size: int, item: int, ts: int, merges: bool) -> int:
    """Return the new size. If it `merges`, an item's older entries become one."""
    if size == len(log):
        size = _drop_oldest(log, _merge_by_item(log, size) if merges else size)
    start, at = span(log, size, item, ts)
    last = start + KEPT_APART - 1
    carried = 0
    if not (merges and last < size and log[last].item == item):
        copy(log, at, log, at + 1, size - at)
        size += 1
    elif at == start:
        _count_in(log[start], 1)
        return size
    else:
        carried, at = count_of(log[start]), at - 1
        copy(log, start + 1, log, start, at - start)
    log[at].item, log[at].stamp = item, ts << COUNT_BITS | 1
    _count_in(log[start], carried)
    return size


@routine
def remove(log: Array, size: int, item: int, since: int, through: int) -> int:
    """Take out the item's newest entry between those times, if any. Return the new size."""
    start, stop = span(log, size, item, through)
    if start == stop or time_of(log[stop - 1]) < since:
        return size
    copy(log, stop, log, stop - 1, size - stop)
    return size - 1


@inlined
def _count_in(entry: Record, count: int) -> None:
    entry.stamp += min(count, _MAX_COUNT - count_of(entry))


@inlined
def _merge_by_item(log: Array, size: int) -> int:
    kept = 1
    for at in range(1, size):
        carried = count_of(log[kept - 1]) if log[at].item == log[kept - 1].item else 0
        kept += not carried
        log[kept - 1].item, log[kept - 1].stamp = log[at].item, log[at].stamp
        _count_in(log[kept - 1], carried)
    return kept


@inlined
def _drop_oldest(log: Array, size: int) -> int:
    """Free all the spare room at once. The cut is found by halving, as nothing can be allocated."""
    excess = size - (len(log) - SPARE_SIGHTINGS)
    if excess <= 0:
        return size
    cut = high = time_of(log[0])
    for at in range(size):
        cut, high = min(cut, time_of(log[at])), max(high, time_of(log[at]))
    older = 0  # than the cut; never more than the excess
    while cut < high:
        middle, count = (cut + high + 1) // 2, 0
        for at in range(size):
            count += time_of(log[at]) < middle
        if count <= excess:
            cut, older = middle, count
        else:
            high = middle - 1
    kept, tied = 0, excess - older
    for at in range(size):
        ts = time_of(log[at])
        tied -= ts == cut
        if ts > cut or (ts == cut and tied < 0):
            log[kept].item, log[kept].stamp = log[at].item, log[at].stamp
            kept += 1
    return kept
