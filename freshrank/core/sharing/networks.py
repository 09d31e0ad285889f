"""Combines the trainers' steps of the dense networks, with one `all_reduce` a round."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from freshrank.core.sharing.group import Group
from freshrank.core.sharing.rows import AGREED
from freshrank.kernels.tables import CHANGED, Table

if TYPE_CHECKING:
    import torch

    from freshrank.models.nn.parts import Part


class Networks:
    """The weights of all rankers' networks. All trainers must hold the same when it is made.

    The changes of k trainers are summed, over the root of k. Adam's steps do not shrink with the
    gradient, and a minibatch that is k times as large steps that far too.
    """

    def __init__(self, weights: Mapping[str, Table], group: Group) -> None:
        self._parts = cast("list[Part]", list(weights.values()))
        self._group = group
        if self._parts:
            device = group.adding_on(self._parts[0].tensor.device)
            self._agreed = [part.tensor.to(device, copy=True) for part in self._parts]
        for part in self._parts:
            part.dirty[part.dirty == CHANGED] = AGREED

    @contextmanager
    def combining(self) -> Iterator[None]:
        """The sums are taken while the block runs."""
        if not self._parts:
            yield
            return
        from freshrank.models.engines.devices import torch_threads

        with torch_threads(1):
            sums = self._changes()
        with self._group.adding_up(sums):
            yield
        with torch_threads(1):
            *changes, counts = sums.split_with_sizes([*map(len, self._agreed), len(self._parts)])
            sides = zip(self._parts, self._agreed, changes, counts.tolist(), strict=True)
            for part, agreed, change, count in sides:
                if count:
                    part.tensor, part.dirty[0] = agreed.add_(change, alpha=count**-0.5), AGREED

    def _changes(self) -> "torch.Tensor":
        """Of each part, and then for each a 1 if it has stepped."""
        import torch

        sides = zip(self._parts, self._agreed, strict=True)
        changes = [part.tensor.to(agreed.device) - agreed for part, agreed in sides]
        has_stepped = [float(part.dirty[0] == CHANGED) for part in self._parts]
        return torch.cat([*changes, changes[0].new_tensor(has_stepped)])
