"""Numba, set up the same way for every loop that must run in order."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, keep the result on disk, and release the GIL while running."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def routine(function: Function) -> Function:
    """Compile a helper that only kernels call. It may neither allocate nor return an array.

    In exchange it counts no references, which is most of the cost of passing arrays around.
    """
    compiler = numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
    )  # type: ignore[call-overload]
    return cast(Function, compiler(function))
