"""A binary heap for kernels, in two arrays. The highest score leads, and then the lowest id."""

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import routine


@routine
def push(scores: Array, ids: Array, size: int, score: float, id_: int) -> int:
    """Return the new size."""
    at = size
    while at and _leads(score, id_, scores[(at - 1) // 2], ids[(at - 1) // 2]):
        scores[at], ids[at] = scores[(at - 1) // 2], ids[(at - 1) // 2]
        at = (at - 1) // 2
    scores[at], ids[at] = score, id_
    return size + 1


@routine
def pop(scores: Array, ids: Array, size: int) -> int:
    """Return the leading id. The heap is then one shorter."""
    leader: int = ids[0]
    hole, last = 0, size - 1
    # Sinking the hole to the bottom takes no branch that a processor could mispredict.
    while 2 * hole + 1 < last:
        left = 2 * hole + 1
        child = left + _leads(scores[left + 1], ids[left + 1], scores[left], ids[left])
        scores[hole], ids[hole] = scores[child], ids[child]
        hole = child
    if hole < last:
        push(scores, ids, hole, scores[last], ids[last])
    return leader


@routine
def _leads(score: float, id_: int, other_score: float, other_id: int) -> bool:
    return (score > other_score) | ((score == other_score) & (id_ < other_id))
