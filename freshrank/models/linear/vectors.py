"""Vectors with a lane for each head of a block, so that one kernel serves blocks of any size.

They exist only inside kernels. A vector's width is part of its type: `lanes_for` takes it from a
tuple, and the other functions from a vector `like`.
"""

# mypy: allow-untyped-calls

import math
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types

from freshrank.kernels.jit import check_span, inlined, intrinsic
from freshrank.kernels.simd import INT32, Vector, convert, repeat

Lanes = Any


@intrinsic
def lanes_for(_: Any, members: Any, value: Any) -> Any:
    """`value`, once for each member of a tuple."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return repeat(builder, arguments[1], len(members))

    return Vector(value, len(members))(members, value), generate


@intrinsic
def width(_: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, like.width)

    return types.intp(like), generate


@intrinsic
def single(_: Any, value: Any) -> Any:
    """The vector in float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return convert(context, builder, arguments[0], value, signature.return_type)

    return Vector(types.float32, value.width)(value), generate


def _address(context: Any, builder: Any, array: Any, value: Any, at: Any, size: int) -> Any:
    """Of `array.flat[at : at + size]`."""
    if array.layout != "C":
        raise TypeError("vectors are read from and written to contiguous arrays only")
    elements = context.make_array(array)(context, builder, value)
    check_span(context, builder, at, size, elements.nitems)
    element = builder.gep(elements.data, [at])
    vector = ir.VectorType(context.get_value_type(array.dtype), size)
    return builder.bitcast(element, vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, at: Any, like: Any) -> Any:
    """`array.flat[at : at + width(like)]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments[0], arguments[1], like.width)
        return builder.load(address, align=1)

    return Vector(array.dtype, like.width)(array, types.intp, like), generate


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, arguments[0], arguments[1], value.width)
        lanes = convert(context, builder, arguments[2], value, Vector(array.dtype, value.width))
        builder.store(lanes, address, align=1)

    return types.void(array, types.intp, value), generate


@intrinsic
def load_columns(_: Any, array: Any, row: Any, like: Any) -> Any:
    """`array[row, :, 0], array[row, :, 1]`, where each row has two numbers for each lane."""
    size = 2 * like.width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        at = builder.mul(arguments[1], arguments[1].type(size))
        both = builder.load(_address(context, builder, array, arguments[0], at, size), align=1)
        columns = [builder.shuffle_vector(both, both, _order(range(n, size, 2))) for n in range(2)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(Vector(array.dtype, like.width), 2)(array, types.intp, like), generate


@intrinsic
def store_columns(_: Any, array: Any, row: Any, left: Any, right: Any) -> Any:
    size = 2 * left.width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = builder.mul(arguments[1], arguments[1].type(size))
        interleaved = _order(n // 2 + n % 2 * left.width for n in range(size))
        both = builder.shuffle_vector(*arguments[2:], interleaved)
        builder.store(both, _address(context, builder, array, arguments[0], at, size), align=1)

    return types.void(array, types.intp, *[Vector(array.dtype, left.width)] * 2), generate


def _order(lanes: Iterable[int]) -> Any:
    numbers = list(lanes)
    return ir.VectorType(INT32, len(numbers))(numbers)


def _lane_by_lane(function: Callable[[float], float]) -> Callable[[Lanes], Lanes]:
    @intrinsic
    def apply(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            scalar, result = context.get_function(function, value.dtype(value.dtype)), arguments[0]
            for lane in map(INT32, range(value.width)):
                number = scalar(builder, [builder.extract_element(result, lane)])
                result = builder.insert_element(result, number, lane)
            return result

        return value(value), generate

    return apply


exp, log = _lane_by_lane(math.exp), _lane_by_lane(math.log)


@intrinsic
def finite_or_zero(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (lanes,) = arguments
        nothing = builder.fsub(lanes, lanes)  # NaN where a lane is not finite
        return builder.select(
            builder.fcmp_ordered("ord", nothing, nothing), lanes, lanes.type(None)
        )

    return value(value), generate


@inlined
def sigmoid(logits: Lanes) -> Lanes:
    return 1 / (1 + exp(0 - logits))


@inlined
def count_not_finite(values: Lanes) -> int:
    count = 0
    for lane in range(width(values)):
        count += not math.isfinite(values[lane])
    return count
