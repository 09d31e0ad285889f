"""Numba's decorators, set up the same way for every loop that must run in order."""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

import gc
import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import numba
import numba.extending
from llvmlite import ir
from numba.core import cgutils, event

from freshrank.kernels.cache import cached_njit, check_arguments

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}

_log = logging.getLogger(__name__)
_kernels: set[Callable[..., Any]] = set()


def kernel(function: Function) -> Function:
    """Compile on first use, keep the result on disk, and release the GIL while running."""
    return _for_python(function)


def loop(function: Function) -> Function:
    """A kernel that may neither allocate nor return an array, and so slices them for free."""
    return _for_python(function, _nrt=False)


def routine(function: Function) -> Function:
    """Compile a helper that only kernels call. It may neither allocate nor return an array.

    In exchange it counts no references, which is most of the cost of passing arrays around.
    """
    return _for_kernels(function, _nrt=False)


def inlined(function: Function) -> Function:
    """A `routine` that is copied into its callers: a call passes seven words for each array."""
    return _for_kernels(function, _nrt=False, forceinline=True)


def spliced(function: Function) -> Function:
    """A large helper with one caller, which is compiled as part of it and under its options.

    Any other helper is optimised by itself, and then again in each function above it.
    """
    return cast(Function, numba.njit(function, inline="always"))


def summing_routine(function: Function) -> Function:
    """A `routine` whose sums may be taken in any order, so that they use vector instructions."""
    return _for_kernels(function, _nrt=False, fastmath={"reassoc", "contract"})


def _for_python(function: Function, **options: Any) -> Function:
    _kernels.add(function)
    return cast(Function, cached_njit(function, nogil=True, **_OPTIONS, **options))


def _for_kernels(function: Function, **options: Any) -> Function:
    """Let kernels call `function`, which is compiled once for each set of argument types.

    Under `njit` alone it would be compiled anew for each constant that it is given, and under
    `register_jitable` for each kind of caller. Callers must give all of its arguments.
    """
    options |= _OPTIONS | {"no_cpython_wrapper": True}
    compiled = numba.njit(function, **options)

    @numba.extending.type_callable(function)
    def infer(context: Any) -> Any:
        @wraps(function)  # for the names of its parameters
        def typer(*arguments: Any, **named: Any) -> Any:
            return context.resolve_function_type(numba.typeof(compiled), arguments, named)

        return typer

    @numba.extending.lower_builtin(function, numba.types.VarArg(numba.types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_function(numba.typeof(compiled), signature)(builder, arguments)

    return function


class _Compiling(event.Listener):
    """Pauses the garbage collector while one of our kernels compiles.

    The compiler makes millions of objects, and each full collection walks all of torch.
    """

    def __init__(self) -> None:
        self._was_collecting: list[bool] = []  # one kernel may call another

    def on_start(self, event: Any) -> None:
        if (function := event.data["dispatcher"].py_func) in _kernels:
            self._was_collecting.append(gc.isenabled())
            gc.disable()
            _announce_compiling()
            check_arguments(function, event.data["args"])

    def on_end(self, event: Any) -> None:
        if event.data["dispatcher"].py_func in _kernels and self._was_collecting.pop():
            gc.enable()


@cache  # once in a process
def _announce_compiling() -> None:
    _log.info("Compiling kernels for this machine. After an install, that takes a minute or two.")


event.register("numba:compile", _Compiling())


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Instructions for kernels: given argument types, it returns a signature and a generator."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))


def check_span(context: Any, builder: Any, start: Any, length: Any, size: Any) -> None:
    """For an intrinsic: with NUMBA_BOUNDSCHECK=1, raise unless the span lies in `range(size)`."""
    if context.enable_boundscheck:
        length = cgutils.intp_t(length) if isinstance(length, int) else length
        with builder.if_then(builder.icmp_signed("!=", length, length.type(0))):
            last = builder.sub(length, length.type(1))
            for index in (start, last, builder.add(start, last)):
                cgutils.do_boundscheck(context, builder, index, size)


@intrinsic
def prefetch(_: Any, array: Any, row: Any) -> Any:
    """Start to load the cache line where `array[row]` begins. Any row number is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(rows.strides, 0))
        address = builder.gep(builder.bitcast(rows.data, ir.IntType(8).as_pointer()), [offset])
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # to read, into every level, as data
        kind = ir.FunctionType(ir.VoidType(), [part.type for part in (address, *flags)])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch.p0", (), kind), [address, *flags]
        )

    return numba.void(array, numba.intp), generate


@intrinsic
def high_product(_: Any, a: Any, b: Any) -> Any:
    """`a * b >> 64`, for numbers that are not negative."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.mul(*(builder.zext(factor, ir.IntType(128)) for factor in arguments))
        return builder.trunc(builder.lshr(product, product.type(64)), ir.IntType(64))

    return numba.int64(numba.int64, numba.uint64), generate


@intrinsic
def _copy(_: Any, source: Any, start: Any, target: Any, at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        origin = context.make_array(source)(context, builder, arguments[0])
        goal = context.make_array(target)(context, builder, arguments[2])
        check_span(context, builder, arguments[1], arguments[4], origin.nitems)
        check_span(context, builder, arguments[3], arguments[4], goal.nitems)
        ends = builder.gep(goal.data, [arguments[3]]), builder.gep(origin.data, [arguments[1]])
        cgutils.raw_memmove(builder, *ends, arguments[4], goal.itemsize)
        return arguments[4]

    if source.dtype != target.dtype or source.layout + target.layout != "CC":
        return None
    return numba.intp(source, numba.intp, target, numba.intp, numba.intp), generate


# In a kernel, `copy(source, start, target, at, size)` is C's memmove, and returns `size`.
copy = cast(Callable[[Any, int, Any, int, int], int], _copy)
