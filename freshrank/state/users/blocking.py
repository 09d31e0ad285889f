"""The items that a user has disliked. The latest dislike or undo decides, by event time."""

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import copy, routine
from freshrank.state.users.record import MAX_BLOCKED


@routine
def note(blocks: Array, size: int, item: int, ts: int, is_undo: bool) -> int:
    """Block or unblock the item, unless something later has decided. Return the new size."""
    key, at = ~item if is_undo else item, _find(blocks, size, item)
    if at < size and (ts < blocks[at].ts or blocks[at].item == key):
        blocks[at].ts = max(blocks[at].ts, ts)
        return size
    if at == MAX_BLOCKED:
        at = _least_needed(blocks)
        if is_undo and blocks[at].item >= 0:
            return size
    if at < size:
        size = at + copy(blocks, at + 1, blocks, at, size - at - 1)
    blocks[size].item, blocks[size].ts = key, ts
    return size + 1


@routine
def decided_at(blocks: Array, size: int, item: int) -> int:
    """The time of the item's latest dislike or undo, or 0."""
    at = _find(blocks, size, item)
    return int(blocks[at].ts) if at < size else 0


@routine
def is_blocked(blocks: Array, size: int, item: int) -> bool:
    at = _find(blocks, size, item)
    return bool(at < size and blocks[at].item == item)


@routine
def _find(blocks: Array, size: int, item: int) -> int:
    for at in range(size):
        if blocks[at].item == item or blocks[at].item == ~item:
            return at
    return size


@routine
def _least_needed(blocks: Array) -> int:
    """The oldest undo of a full list, or else its oldest dislike."""
    for at in range(len(blocks)):
        if blocks[at].item < 0:
            return at
    return 0
