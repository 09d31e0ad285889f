"""Finds which of any ranker's weights belong to which declared kind of feedback.

Each kind's are stored under its name. What is left is laid out as in a ranker that has only the
click and dislike heads, so kinds can come and go without disturbing the rest.

The ranker is built with more and more heads. A tensor that appears belongs to the head that
brought it. An axis that grows has a run of entries for each head, and where those lie is found by
trial: with the right choice, one more head leaves the others' logits as they were.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch

from freshrank.kernels.columns import Array
from freshrank.models.nn.buffers import stored_tensors
from freshrank.models.rankers.base import Ranker
from freshrank.models.rankers.inputs import sample_inputs
from freshrank.schema.heads import BUILT_IN

_BASE = len(BUILT_IN)
_INTERLEAVED = -1  # as in `view(k, heads)`, where the others are as in `view(heads, k)`
_MOST_TRIALS = 1000
_NO_AXIS = 64


class IrregularError(Exception):
    """Not every head adds the same tensors, and the same number of entries to each axis."""


class _Axis(NamedTuple):
    size: int  # with the built-in heads alone
    growth: int  # for each further head

    def offsets(self) -> list[int]:
        """Where the declared kinds' entries may begin, the likeliest first."""
        first = min(_BASE * self.growth, self.size)
        if first < self.size:
            return [first, *range(self.size, first, -1)]
        return (
            [first, _INTERLEAVED] if self.growth > 1 and first == _BASE * self.growth else [first]
        )

    def owners(self, kinds: int, offset: int) -> Array:
        bits = 1 << np.arange(kinds)
        if offset == _INTERLEAVED:
            return np.tile(np.pad(bits, (_BASE, 0)), self.growth)
        return np.insert(np.zeros(self.size, np.int64), offset, bits.repeat(self.growth))


class _Tensor(NamedTuple):
    owner: int  # of all of it, or 0
    axes: list[_Axis]


class _Choice(NamedTuple):
    offsets: dict[_Axis, int]
    zeroed_from: int  # a kind's entries along this axis and later ones begin as zeros

    def along_axes(self, tensor: _Tensor, kinds: int) -> tuple[Array, ...]:
        """The owners along each axis, shaped to broadcast."""
        return np.ix_(*(axis.owners(kinds, self.offsets.get(axis, 0)) for axis in tensor.axes))

    def owners(self, tensor: _Tensor, kinds: int) -> Array:
        return reduce(np.bitwise_or, self.along_axes(tensor, kinds), np.array(tensor.owner))


def divide_among_heads(
    ranker: Ranker, base: Ranker, build: Callable[[int], Ranker]
) -> dict[str, Array]:
    """For each stored tensor, an array of its shape with bit k set where declared kind k owns it.

    `base` has the built-in heads alone, and `build` makes a ranker with so many heads. The shared
    parameters of `ranker` are set to those of `base`, and what they read of a kind to zeros.
    """
    kinds = ranker.spec.heads - _BASE
    shapes = [_shapes(base), *(_shapes(build(_BASE + 1 + n)) for n in range(kinds + 1))]
    tensors = _growth(shapes)
    choice = _by_trial(tensors, build(_BASE), build(_BASE + 1))
    _take_over(ranker, base, tensors, choice)
    return {name: choice.owners(tensors[name], kinds) for name in stored_tensors(ranker)}


def _shapes(ranker: Ranker) -> dict[str, Array]:
    return {name: np.array(one.shape, np.int64) for name, one in stored_tensors(ranker).items()}


def _growth(shapes: list[dict[str, Array]]) -> dict[str, _Tensor]:
    """`shapes[n]` are those with n declared kinds. The last has one more than is wanted."""
    tensors = {}
    for name in dict.fromkeys(name for own in shapes[:-1] for name in own):
        first = next(n for n, own in enumerate(shapes) if name in own)
        seen = [own.get(name) for own in shapes[first:]]
        if any(shape is None or len(shape) != len(shapes[first][name]) for shape in seen):
            raise IrregularError
        steps = np.diff(np.array(seen), axis=0)
        sizes = shapes[first][name] - first * steps[0]
        if (steps != steps[0]).any() or (steps < 0).any() or (sizes < 0).any():
            raise IrregularError
        axes = list(map(_Axis, sizes.tolist(), steps[0].tolist()))
        tensors[name] = _Tensor((1 << first) >> 1, axes)
    last, earlier = shapes[-1], range(len(shapes) - 1)
    added = [
        [last[name].tolist() for name in shapes[n + 1] if name not in shapes[n]] for n in earlier
    ]
    if any(own != added[0] for own in added):
        raise IrregularError
    return tensors


def _by_trial(tensors: dict[str, _Tensor], base: Ranker, larger: Ranker) -> _Choice:
    """If no choice keeps the logits, as when a softmax spans the heads, the likeliest one."""
    inputs, start = sample_inputs(base.spec), {}
    with torch.no_grad():
        for parameter in [*base.parameters(), *larger.parameters()]:
            if parameter.requires_grad:  # a layer of zeros would hide a wrong choice
                start[parameter] = parameter.add_(0.1 * torch.randn_like(parameter)).clone()
        expected = base(inputs)
        kept = [column + (column >= _BASE) for column in range(expected.shape[1])]
        for choice in islice(_choices(tensors), _MOST_TRIALS):
            for parameter, values in start.items():
                parameter.copy_(values)
            _take_over(larger, base, tensors, choice)
            if (larger(inputs)[:, kept] - expected).abs().max() <= 1e-5 * expected.abs().max():
                return choice
    return next(_choices(tensors))


def _choices(tensors: dict[str, _Tensor]) -> Iterator[_Choice]:
    """Zeros are a last resort, since two layers of them in a row would never learn."""
    growing = sorted({axis for tensor in tensors.values() for axis in tensor.axes if axis.growth})
    for offsets in product(*(axis.offsets() for axis in reversed(growing))):
        for zeroed_from in (_NO_AXIS, 1, 0):
            yield _Choice(dict(zip(reversed(growing), offsets, strict=True)), zeroed_from)


def _take_over(ranker: Ranker, base: Ranker, tensors: dict[str, _Tensor], choice: _Choice) -> None:
    kinds, own = ranker.spec.heads - _BASE, dict(ranker.named_parameters())
    for name, shared in base.named_parameters():
        values = own[name].detach()
        values[torch.from_numpy(np.asarray(choice.owners(tensors[name], kinds) == 0))] = (
            shared.detach().flatten()
        )
        for owners in choice.along_axes(tensors[name], kinds)[choice.zeroed_from :]:
            values.masked_fill_(torch.from_numpy(owners != 0), 0)
