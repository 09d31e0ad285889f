"""SIMD for kernels: a number type that holds several floats, with one instruction for all.

Numba vectorises a long, simple loop by itself. A network's loops are short, and their lengths are
settings, so it leaves them scalar. LLVM fits these vectors to whatever the processor has.
"""
# mypy: allow-untyped-calls

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

from freshrank.columns import Array
from freshrank.jit import Function, inlined, intrinsic

Lanes = Any  # in a kernel: takes +, -, *, /, min, max and >, which gives ones and zeros

WIDTH = 16  # of the lanes in an array of them
RUN = 8  # of those that `load` takes from a row of floats

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class _Type(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"{width} lanes")


@register_model(_Type)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Type) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.width))


def _repeat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, width)(None))


def _define(functions: list[Any], instruction: Callable[[Any, Any, Any], Any]) -> None:
    """For two lanes, or for lanes and a number on either side."""

    def typer(a: Any, b: Any) -> Any:
        return next((kind for kind in (a, b) if isinstance(kind, _Type)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width = signature.return_type.width
        a, b = (
            value
            if isinstance(kind, _Type)
            else _repeat(builder, context.cast(builder, value, kind, types.float32), width)
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return instruction(builder, a, b)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in (_Type, _Type), (_Type, types.Number), (types.Number, _Type):
            lower_builtin(function, *kinds)(generate)


_FUSE = ["contract"]  # lets a product and a sum become one instruction
_define([operator.add, operator.iadd], lambda build, a, b: build.fadd(a, b, flags=_FUSE))
_define([operator.sub, operator.isub], lambda build, a, b: build.fsub(a, b, flags=_FUSE))
_define([operator.mul, operator.imul], lambda build, a, b: build.fmul(a, b, flags=_FUSE))
_define([operator.truediv], lambda build, a, b: build.fdiv(a, b))
_define([operator.gt], lambda build, a, b: build.uitofp(build.fcmp_ordered(">", a, b), a.type))
_define([min], lambda build, a, b: build.select(build.fcmp_ordered("<", b, a), b, a))
_define([max], lambda build, a, b: build.select(build.fcmp_ordered(">", b, a), b, a))


@intrinsic
def every(_: Any, number: Any) -> Any:
    """That number in each of WIDTH lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, context.cast(builder, arguments[0], number, types.float32), WIDTH)

    return _Type(WIDTH)(number), generate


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
        integers = ir.VectorType(_INT, whole.width)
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
        return _Type(RUN)(matrix, types.intp, types.intp), generate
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
        address = _address(context, builder, signature, arguments, ir.VectorType(_INT, count))
        run, wanted = builder.load(address, align=4), _repeat(builder, arguments[4], count)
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
    result = types.Array(_Type(WIDTH), array.ndim - 1, "A", aligned=False)
    return _view(array, result, lambda shape, strides: (shape[:-1], strides[:-1]))


@intrinsic
def floats(_: Any, array: Any) -> Any:
    """An array of lanes as one of floats, with one more axis."""
    size = cgutils.intp_t
    result = types.Array(types.float32, array.ndim + 1, "A")
    return _view(array, result, lambda shape, strides: ([*shape, size(WIDTH)], [*strides, size(4)]))


def allocator(function: Function) -> Function:
    """Compile a helper that only kernels call, and that returns arrays."""
    compiler = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[call-overload]
    return cast(Function, compiler(function))


@allocator
def zeros(rows: int, columns: int) -> Array:
    matrix: Array = as_lanes(np.zeros((rows, columns, WIDTH), np.float32))
    return matrix
