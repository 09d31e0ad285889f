"""Two floats in one SIMD register, so that a kernel works on both heads with each instruction.

A pair is a `Vector` that rounds as numpy does. Pairs exist only inside kernels.
"""

# mypy: allow-untyped-calls

import math
from typing import Any

from llvmlite import ir
from numba import types

from freshrank.kernels.jit import check_span, inlined, intrinsic
from freshrank.kernels.simd import INT32, Vector, convert, repeat

Pair = Any


def _pair_of(dtype: types.Float) -> Vector:
    return Vector(dtype, 2, fused=False)


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """With the precision of the first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.insert_element(repeat(builder, arguments[0], 2), arguments[1], INT32(1))

    return _pair_of(first)(first, first), generate


@intrinsic
def single(_: Any, value: Any) -> Any:
    """The pair in float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return convert(context, builder, arguments[0], value, signature.return_type)

    return _pair_of(types.float32)(value), generate


def _vector_at(context: Any, builder: Any, array: Any, value: Any, at: Any, lanes: int) -> Any:
    """The address of `array.flat[at : at + lanes]`."""
    if array.layout != "C":
        raise TypeError("pairs are read from and written to contiguous arrays only")
    elements = context.make_array(array)(context, builder, value)
    check_span(context, builder, at, lanes, elements.nitems)
    element = builder.gep(elements.data, [at])
    vector = ir.VectorType(context.get_value_type(array.dtype), lanes)
    return builder.bitcast(element, vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array.flat[at : at + 2]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _vector_at(context, builder, array, arguments[0], arguments[1], 2), align=1
        )

    return _pair_of(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _vector_at(context, builder, array, arguments[0], arguments[1], 2)
        both = convert(context, builder, arguments[2], value, _pair_of(array.dtype))
        builder.store(both, place, align=1)

    return types.void(array, types.intp, value), generate


@intrinsic
def load_columns(_: Any, array: Any, row: Any) -> Any:
    """`array[row, :, 0], array[row, :, 1]`, where each row is 2 by 2."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        at = builder.mul(arguments[1], arguments[1].type(4))
        both = builder.load(_vector_at(context, builder, array, arguments[0], at, 4), align=1)
        columns = [builder.shuffle_vector(both, both, _lanes(n, n + 2)) for n in range(2)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_pair_of(array.dtype), 2)(array, types.intp), generate


@intrinsic
def store_columns(_: Any, array: Any, row: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = builder.mul(arguments[1], arguments[1].type(4))
        both = builder.shuffle_vector(*arguments[2:], _lanes(0, 2, 1, 3))
        builder.store(both, _vector_at(context, builder, array, arguments[0], at, 4), align=1)

    return types.void(array, types.intp, *[_pair_of(array.dtype)] * 2), generate


def _lanes(*numbers: int) -> Any:
    return ir.VectorType(INT32, len(numbers))(list(numbers))


@inlined
def sigmoid(logits: Pair) -> Pair:
    return 1 / (1 + pair(math.exp(-logits[0]), math.exp(-logits[1])))


@inlined
def is_finite(values: Pair) -> bool:
    return math.isfinite(values[0]) and math.isfinite(values[1])


@inlined
def finite(values: Pair) -> tuple[Pair, int]:
    """With 0 for each that is not finite, and how many those were."""
    first, second, zero = values[0], values[1], type(values[0])(0)
    keep_first, keep_second = math.isfinite(first), math.isfinite(second)
    kept = pair(first if keep_first else zero, second if keep_second else zero)
    return kept, 2 - keep_first - keep_second
