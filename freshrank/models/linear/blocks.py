"""Which heads share a table.

Clicks and dislikes do, so that one look-up serves both. Each declared kind has tables of its own,
under its name: adding or removing one touches no other, and a table that a checkpoint lacks is
simply blank.
"""

from typing import NamedTuple

from freshrank.schema.heads import BUILT_IN, Heads


class Block(NamedTuple):
    """Neighbouring heads whose state is stored together."""

    name: str  # empty for the built-in heads
    columns: tuple[int, ...]  # of labels and predictions

    def table(self, stem: str) -> str:
        """What its table of that sort is called, such as `wide` or `wide.p_like`."""
        return f"{stem}.{self.name}" if self.name else stem


def blocks_of(heads: Heads) -> list[Block]:
    """The built-in heads' block, and then one for each declared kind."""
    built_in = len(BUILT_IN)
    declared = (Block(head.column, (at,)) for at, head in enumerate(heads[built_in:], built_in))
    return [Block("", tuple(range(built_in))), *declared]
