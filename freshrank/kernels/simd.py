"""A number type for kernels that holds several floats, with one instruction for all.

A vector takes `+ - * /`, `min`, `max`, `math.sqrt` and indexing, and rounds as numpy does.
Of two vectors, the left one sets the precision. A plain number beside one is given its precision,
so that a literal does not widen float32 arithmetic as it does in Numba. LLVM picks the
instructions, on any processor.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `width` floats in one register."""

    def __init__(self, dtype: types.Float, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"{width} lanes of {dtype}")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager[kind.dtype].get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def repeat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, width)(None))


def convert(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """A number, or a vector of the same width, as that kind of vector."""
    if not isinstance(source, Vector):
        return repeat(builder, context.cast(builder, value, source, target.dtype), target.width)
    resize = builder.fpext if source.dtype.bitwidth < target.dtype.bitwidth else builder.fptrunc
    return resize(value, context.get_value_type(target))


def _define(functions: list[Any], instruction: Callable[[Any, Any, Any], Any]) -> None:
    def infer(a: Any, b: Any) -> Any:
        return next((kind for kind in (a, b) if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result, operands = signature.return_type, zip(arguments, signature.args, strict=True)
        a, b = (convert(context, builder, value, kind, result) for value, kind in operands)
        return instruction(builder, a, b)

    for function in functions:
        type_callable(function)(lambda _: infer)
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *kinds)(generate)


_define([operator.add, operator.iadd], ir.IRBuilder.fadd)
_define([operator.sub, operator.isub], ir.IRBuilder.fsub)
_define([operator.mul, operator.imul], ir.IRBuilder.fmul)
_define([operator.truediv], ir.IRBuilder.fdiv)
# As in Python, a NaN on the left comes through.
_define([min], lambda build, a, b: build.select(build.fcmp_ordered("<", b, a), b, a))
_define([max], lambda build, a, b: build.select(build.fcmp_ordered(">", b, a), b, a))


@type_callable(math.sqrt)
def _infer_root(_: Any) -> Any:
    return lambda vector: vector if isinstance(vector, Vector) else None


@lower_builtin(math.sqrt, Vector)
def _root(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, vector = signature.return_type, arguments[0].type
    name = f"llvm.sqrt.v{kind.width}f{kind.dtype.bitwidth}"
    root = builder.module.declare_intrinsic(name, (), ir.FunctionType(vector, [vector]))
    return builder.call(root, arguments)


@type_callable(operator.getitem)
def _infer_lane(_: Any) -> Any:
    return lambda vector, lane: vector.dtype if isinstance(vector, Vector) else None


@lower_builtin(operator.getitem, Vector, types.Integer)
def _lane(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_element(*arguments)
