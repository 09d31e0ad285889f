"""Wide vectors of float32 for the networks' kernels, and arrays of them.

Numba vectorises a long, simple loop by itself. A network's loops are short, and their lengths are
settings, so it leaves them scalar.
"""
# mypy: allow-untyped-calls

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.np.arrayobj import populate_array

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import allocator, check_span, inlined, intrinsic
from freshrank.kernels.simd import INT32, Vector, convert, repeat

Lanes = Any  # in a kernel, a `Vector`

WIDTH = 16  # of the lanes in an array of them
RUN = 8  # of those that `load` takes from a row of floats

_FLOAT = ir.FloatType()
_LANES, _RUN = (Vector(types.float32, width, fused=True) for width in (WIDTH, RUN))


@intrinsic
def every(_: Any, number: Any) -> Any:
    """That number in each of WIDTH lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return convert(context, builder, arguments[0], number, _LANES)

    return _LANES(number), generate


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (vector,) = arguments
        kind = ir.FunctionType(_FLOAT, [_FLOAT, vector.type])
        add = builder.module.declare_intrinsic(
            f"llvm.vector.reduce.fadd.v{lanes.width}f32", (), kind
        )
        return builder.call(add, [_FLOAT(0), vector], fastmath=["reassoc"])

    return types.float32(lanes), generate


@intrinsic
def _power_of_two(_: Any, whole: Any) -> Any:
    """Zero for -127."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = ir.VectorType(INT32, whole.width)
        exponent = builder.add(builder.fptosi(arguments[0], integers), integers(127))
        return builder.bitcast(builder.shl(exponent, integers(23)), arguments[0].type)

    return whole(whole), generate


_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)
_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits left for a fraction
_NEGLIGIBLE = -30.0


@inlined
def exp(x: Lanes) -> Lanes:
    """For x ≤ 0. What is negligible beside 1 becomes 0, before it can breed slow denormals."""
    bounded = max(x, _NEGLIGIBLE)
    whole = (bounded * _LOG2_E + _ROUNDER) - _ROUNDER
    r = bounded - whole * _LN_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _power_of_two(whole) * (x > _NEGLIGIBLE)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    rows, columns = cgutils.unpack_tuple(builder, array.shape)
    check_span(context, builder, arguments[1], 1, rows)
    check_span(context, builder, arguments[2], vector.count, columns)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, arguments[1:3])
    return builder.bitcast(pointer, vector.as_pointer())


def _is_matrix(kind: Any, dtype: Any) -> bool:
    return bool((kind.ndim, kind.dtype, kind.layout) == (2, dtype, "C"))


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + RUN]`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.VectorType(_FLOAT, RUN))
        return builder.load(address, align=4)

    if _is_matrix(matrix, types.float32):
        return _RUN(matrix, types.intp, types.intp), generate
    return None


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value = arguments[3]
        builder.store(value, _address(context, builder, signature, arguments, value.type), align=4)

    if _is_matrix(matrix, types.float32):
        return types.void(matrix, types.intp, types.intp, lanes), generate
    return None


@intrinsic
def count_equal(_: Any, matrix: Any, row: Any, column: Any, width: Any, value: Any) -> Any:
    """`sum(matrix[row, column : column + width] == value)`, for int32 and a constant width."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = width.literal_value
        address = _address(context, builder, signature, arguments, ir.VectorType(INT32, count))
        run, wanted = builder.load(address, align=4), repeat(builder, arguments[4], count)
        equal = builder.bitcast(builder.icmp_signed("==", run, wanted), ir.IntType(count))
        return builder.ctpop(builder.zext(equal, ir.IntType(64)))

    if _is_matrix(matrix, types.int32) and isinstance(width, types.IntegerLiteral):
        return types.int64(matrix, types.intp, types.intp, width, types.int32), generate
    return None


def _view(source: Any, result: Any, axes: Callable[..., tuple[list[Any], list[Any]]]) -> Any:
    """The same memory as another type, with the shape and strides that `axes` makes of its own."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        old = context.make_array(source)(context, builder, arguments[0])
        new = context.make_array(result)(context, builder)
        shape, strides = axes(*(cgutils.unpack_tuple(builder, x) for x in (old.shape, old.strides)))
        data = builder.bitcast(old.data, new.data.type)
        populate_array(new, data, shape, strides, strides[-1], old.meminfo)
        if context.enable_nrt:
            context.nrt.incref(builder, result, new._getvalue())
        return new._getvalue()

    return result(source), generate


@intrinsic
def as_lanes(_: Any, array: Any) -> Any:
    """An array whose last axis is WIDTH adjacent floats, as one of lanes."""
    # Of any layout, so that its slices and its transpose need no code of their own.
    result = types.Array(_LANES, array.ndim - 1, "A", aligned=False)
    return _view(array, result, lambda shape, strides: (shape[:-1], strides[:-1]))


@intrinsic
def floats(_: Any, array: Any) -> Any:
    """An array of lanes as one of floats, with one more axis."""
    size = cgutils.intp_t
    result = types.Array(types.float32, array.ndim + 1, "A")
    return _view(array, result, lambda shape, strides: ([*shape, size(WIDTH)], [*strides, size(4)]))


@allocator
def zeros(rows: int, columns: int) -> Array:
    matrix: Array = as_lanes(np.zeros((rows, columns, WIDTH), np.float32))
    return matrix
