"""Numba's compiler, without the work that it would repeat for each helper of a kernel.

Numba optimises a helper and makes machine code for it, and then does both again in each caller.
It also compiles a function anew for each constant that it is given.
"""

# mypy: allow-untyped-calls

import gc
from collections.abc import Callable
from typing import Any, NoReturn

from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from freshrank.kernels.cache import KernelCache
from freshrank.kernels.shortcuts import install

install()


class _Dispatcher(CPUDispatcher):
    def enable_caching(self) -> None:
        self._cache = KernelCache(self.py_func)

    def compile(self, sig: Any) -> Any:
        """The compiler makes millions of objects, and each full collection walks all of torch."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile(sig)
        finally:
            if was_collecting:
                gc.enable()

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Constants count as plain numbers. LLVM still folds them wherever it inlines."""
        plain = {name: types.unliteral(kind) for name, kind in kws.items()}
        return super().get_call_template(tuple(map(types.unliteral, args)), plain)


class _HelperDispatcher(_Dispatcher):
    def add_overload(self, cres: Any) -> None:
        self.overloads[tuple(cres.signature.args)] = cres


class _Unfinished(JITCodeLibrary):
    """LLVM code that is only ever linked into callers, which optimise it with their own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        def entry_point(*_: Any) -> NoReturn:
            raise TypeError(f"only kernels can call {func.__qualname__}; use its `py_func`")

        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _Unfinished(context.codegen(), func.__qualname__)
        result = super().compile_extra(func)
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def for_python(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = _Dispatcher(function, targetoptions=_OPTIONS | {"nogil": True} | options)
    dispatcher.enable_caching()
    return dispatcher


def for_kernels(function: Callable[..., Any], **options: Any) -> Any:
    options = _OPTIONS | {"no_cpython_wrapper": True} | options
    return _HelperDispatcher(function, targetoptions=options, pipeline_class=_HelperCompiler)
