"""Direct instructions for the simplest uses of `min`, `max`, `np.empty` and `np.zeros`.

Numba's own are Python functions, which it compiles for each combination of argument types and
options. These give the same results, and leave every other use to those.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.core.typing.npydecl import parse_dtype, parse_shape
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython.builtins import do_minmax
from numba.extending import lower_builtin
from numba.np.arrayobj import _empty_nd_impl, _parse_empty_args


def _prefer(function: Any, result_of: Callable[..., Any]) -> None:
    @infer_global(function)
    class Template(AbstractTemplate):
        metadata = {"target": "cpu"}  # noqa: RUF012 (Numba tries its "generic" ones later)

        def generic(self, args: Any, kws: Any) -> Any:
            args = [types.unliteral(kind) for kind in args]
            result = None if kws else result_of(self.context, *args)
            return None if result is None else result(*args)


def _common_type(context: Any, *kinds: Any) -> Any:
    if len(kinds) == 2 and all(isinstance(kind, types.Integer | types.Float) for kind in kinds):
        return context.unify_types(*kinds)
    return None


def _array_type(_: Any, shape: Any, *dtypes: Any) -> Any:
    dimensions = parse_shape(shape)
    if dimensions and all(isinstance(dtype, types.DTypeSpec) for dtype in dtypes):
        return types.Array(parse_dtype(*dtypes) if dtypes else types.float64, dimensions, "C")
    return None


def _define_extreme(function: Any, beats: Any) -> None:
    _prefer(function, _common_type)

    @lower_builtin(function, types.Number, types.Number)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return do_minmax(context, builder, signature.args, arguments, beats)


def _define_allocation(function: Any, *, zeroed: bool) -> None:
    _prefer(function, _array_type)

    @lower_builtin(function, types.Any)
    @lower_builtin(function, types.Any, types.DTypeSpec)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, shape = _parse_empty_args(context, builder, signature, arguments)
        array = _empty_nd_impl(context, builder, kind, shape)
        if zeroed:
            cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
        return array._getvalue()


def install() -> None:
    _define_extreme(min, operator.lt)
    _define_extreme(max, operator.gt)
    _define_allocation(np.empty, zeroed=False)
    _define_allocation(np.zeros, zeroed=True)
