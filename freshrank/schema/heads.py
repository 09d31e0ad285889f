"""The kinds of feedback. Every ranker has a head, which is one prediction, for each."""

from collections.abc import Mapping
from typing import NamedTuple

from xxhash import xxh32_intdigest


class Head(NamedTuple):
    """One kind of feedback. Its head predicts a chance or, if it is `numeric`, a mean."""

    name: str
    numeric: bool = False

    @property
    def key(self) -> int:
        """31 bits that stand for it in stored state, whatever other kinds there are. It is never
        0, and it is odd if the kind is numeric."""
        return max(xxh32_intdigest(self.name.encode()) >> 2, 1) << 1 | self.numeric

    @property
    def column(self) -> str:
        """What its prediction is called, such as `p_like` or `mean_watch_ms`."""
        return f"{'mean' if self.numeric else 'p'}_{self.name}"


Heads = tuple[Head, ...]

BUILT_IN: Heads = Head("click"), Head("dislike")
CLICK_HEAD, DISLIKE_HEAD = range(len(BUILT_IN))


def heads_with(is_numeric: Mapping[str, bool]) -> Heads:
    """Clicks, dislikes, and then these kinds by name, so that their order in a file is free."""
    return *BUILT_IN, *(Head(*kind) for kind in sorted(is_numeric.items()))
