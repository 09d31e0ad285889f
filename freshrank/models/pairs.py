"""Two floats in one SIMD register, so that a kernel works on both heads with each instruction.

A pair takes `+ - * /`, `min`, `max`, `math.sqrt` and indexing. A plain number beside it is given
the pair's precision, so that a literal does not widen float32 arithmetic as it does in Numba.
LLVM picks the instructions, on any processor. Pairs exist only inside kernels.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from freshrank.jit import inlined, intrinsic

Pair = Any


class _PairType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"pair of {dtype}")


@register_model(_PairType)
class _PairModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _PairType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), 2))


def _join(builder: Any, lanes: list[Any]) -> Any:
    joined = ir.VectorType(lanes[0].type, 2)(ir.Undefined)
    for lane, value in enumerate(lanes):
        joined = builder.insert_element(joined, value, ir.IntType(32)(lane))
    return joined


def _convert(context: Any, builder: Any, value: Any, source: Any, dtype: types.Float) -> Any:
    """A number or a pair, as a pair of that precision."""
    if not isinstance(source, _PairType):
        return _join(builder, [context.cast(builder, value, source, dtype)] * 2)
    resize = builder.fpext if source.dtype.bitwidth < dtype.bitwidth else builder.fptrunc
    return resize(value, context.get_value_type(_PairType(dtype)))


def _define(operation: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    """Of two pairs, the left one sets the precision."""

    @type_callable(operation)
    def infer(_: Any) -> Any:
        return lambda a, b: next((x for x in (a, b) if isinstance(x, _PairType)), None)

    @lower_builtin(operation, _PairType, _PairType)
    @lower_builtin(operation, _PairType, types.Number)
    @lower_builtin(operation, types.Number, _PairType)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        a, b = (_convert(context, builder, *one, signature.return_type.dtype) for one in operands)
        return build(builder, a, b)


for _operation in (operator.add, operator.iadd):
    _define(_operation, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
# As in Python, a NaN on the left comes through.
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


@type_callable(math.sqrt)
def _infer_root(_: Any) -> Any:
    return lambda pair: pair if isinstance(pair, _PairType) else None


@lower_builtin(math.sqrt, _PairType)
def _root(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    name, vector = f"llvm.sqrt.v2f{signature.return_type.dtype.bitwidth}", arguments[0].type
    root = builder.module.declare_intrinsic(name, (), ir.FunctionType(vector, [vector]))
    return builder.call(root, arguments)


@type_callable(operator.getitem)
def _infer_lane(_: Any) -> Any:
    return lambda pair, lane: pair.dtype if isinstance(pair, _PairType) else None


@lower_builtin(operator.getitem, _PairType, types.Integer)
def _lane(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_element(*arguments)


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """With the precision of the first."""
    return _PairType(first)(first, first), lambda _, builder, __, lanes: _join(builder, lanes)


@intrinsic
def single(_: Any, value: Any) -> Any:
    """The pair in float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _convert(context, builder, arguments[0], value, types.float32)

    return _PairType(types.float32)(value), generate


def _vector_at(context: Any, builder: Any, array: Any, value: Any, at: Any, lanes: int) -> Any:
    """The address of `array.flat[at : at + lanes]`."""
    if array.layout != "C":
        raise TypeError("pairs are read from and written to contiguous arrays only")
    element = builder.gep(context.make_array(array)(context, builder, value).data, [at])
    vector = ir.VectorType(context.get_value_type(array.dtype), lanes)
    return builder.bitcast(element, vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array.flat[at : at + 2]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _vector_at(context, builder, array, arguments[0], arguments[1], 2), align=1
        )

    return _PairType(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _vector_at(context, builder, array, arguments[0], arguments[1], 2)
        builder.store(_convert(context, builder, arguments[2], value, array.dtype), place, align=1)

    return types.void(array, types.intp, value), generate


@intrinsic
def load_columns(_: Any, array: Any, row: Any) -> Any:
    """`array[row, :, 0], array[row, :, 1]`, where each row is 2 by 2."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        at = builder.mul(arguments[1], arguments[1].type(4))
        both = builder.load(_vector_at(context, builder, array, arguments[0], at, 4), align=1)
        columns = [builder.shuffle_vector(both, both, _lanes(n, n + 2)) for n in range(2)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_PairType(array.dtype), 2)(array, types.intp), generate


@intrinsic
def store_columns(_: Any, array: Any, row: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = builder.mul(arguments[1], arguments[1].type(4))
        both = builder.shuffle_vector(*arguments[2:], _lanes(0, 2, 1, 3))
        builder.store(both, _vector_at(context, builder, array, arguments[0], at, 4), align=1)

    return types.void(array, types.intp, *[_PairType(array.dtype)] * 2), generate


def _lanes(*numbers: int) -> Any:
    return ir.VectorType(ir.IntType(32), len(numbers))(list(numbers))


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
