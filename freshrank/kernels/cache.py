"""The disk cache of a kernel, keyed by everything that decides its machine code.

Numba's own looks only at the kernel's file, though the code includes helpers and constants from
others. It also fails at import where it cannot write, and loads from any folder.
"""

# mypy: allow-untyped-calls

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from freshrank.kernels import cache_folders
from freshrank.kernels.source_stamps import stamp

_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__
_SWITCHES = (
    *("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX"),
    *("DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES", "DEBUG_JIT", "DEBUG_NRT"),
)

_log = logging.getLogger(__name__)


class KernelCache(NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Now, at import: by the first call an upgrade may have replaced the files.
        self._stamp = stamp(Path(function.__code__.co_filename))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        content = cache_folders.read(self._name(sig, target_context.codegen()))
        if content is None:
            _announce_compiling()
            return None
        return CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # an address holds only in this process
            cache_folders.write(self._name(sig, cres.codegen), serialize.dumps(cres._reduce()))

    def _name(self, arguments: Any, codegen: Any) -> str:
        function = self._function
        key = (
            self._stamp,
            function.__module__,
            function.__code__.co_firstlineno,
            [serialize.dumps(cell.cell_contents) for cell in function.__closure__ or ()],
            _describe(arguments),
            _VERSIONS,
            [getattr(config, switch) for switch in _SWITCHES],
            codegen.magic_tuple(),  # the CPU and its features
        )
        return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def _describe(kind: Any) -> Any:
    """A type's name, with its named tuples' fields, whose source the kernel need not import."""
    if isinstance(kind, tuple):
        return [_describe(part) for part in kind]
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", tuple)
        fields, parts = getattr(kind, "fields", ()), getattr(kind, "types", ())
        return named.__module__, str(kind), fields, _describe(tuple(parts))
    return str(kind)


@cache  # once in a process
def _announce_compiling() -> None:
    _log.info("Compiling kernels for this machine. After an install, that takes a minute or two.")
