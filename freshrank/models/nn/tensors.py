"""Named tuples of columns, which are arrays on the host and tensors in a network."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from freshrank.kernels.columns import Array

Column = TypeVar("Column", Array, Tensor)


def leaves(columns: Any) -> list[Any]:
    """The columns of nested tuples, in order."""
    if not isinstance(columns, tuple):
        return [columns]
    return [leaf for part in columns for leaf in leaves(part)]


def with_leaves(like: Any, columns: Iterator[Any]) -> Any:
    if not isinstance(like, tuple):
        return next(columns)
    return type(like)(*[with_leaves(part, columns) for part in like])


def to_device(columns: Any, device: torch.device) -> Any:
    """It does not wait for the device's earlier work. Unpinned memory is read before it returns."""
    tensors = map(torch.from_numpy, leaves(columns))
    return with_leaves(columns, (one.to(device, non_blocking=True) for one in tensors))


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, whose backward pass would sort the rows on a GPU."""
    if rows.dim() == 1:
        return table.index_select(0, rows)
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])
