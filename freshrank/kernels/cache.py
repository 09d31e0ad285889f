"""Numba's disk cache, with a locator of our own that keys a kernel by all that decides its code.

By itself Numba looks only at the kernel's file, though the code includes helpers and constants
from others. It also loads from any folder, and lets two processes mix up each other's entries.
"""

import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import event

from freshrank.kernels import cache_folders
from freshrank.kernels.source_stamps import reached_from, stamp

_CONFIG: Any = numba.config
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__
_SWITCHES = (
    *("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX"),
    *("DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES", "DEBUG_JIT", "DEBUG_NRT"),
)


def cached_njit(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit(cache=True)` with our locator. Other functions keep their own."""
    others, _CONFIG.CACHE_LOCATOR_CLASSES = _CONFIG.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
    try:
        return numba.njit(function, cache=cache_folders.writable() is not None, **options)
    finally:
        _CONFIG.CACHE_LOCATOR_CLASSES = others


def check_arguments(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> None:
    """Refuse a named tuple whose fields could change without changing the kernel's key."""
    reached = reached_from(Path(inspect.getfile(function)))
    for named in _named_tuples(arguments):
        if Path(inspect.getfile(named)) not in reached:
            raise TypeError(
                f"the kernel {function.__qualname__} is given a {named.__name__}, so "
                f"{function.__module__} must import that from {named.__module__}"
            )


class Locator:
    """Where Numba keeps one kernel. Numba's own index adds the argument types and the CPU."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file  # Numba names it in a warning
        key = (
            stamp(Path(file)),  # now, at import: by the first call, an upgrade may have come
            function.__module__,
            function.__code__.co_firstlineno,
            _VERSIONS,
            [getattr(_CONFIG, switch, None) for switch in _SWITCHES],
        )
        self._key = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self._entry = cache_folders.entry(f"{function.__name__}-{self._key}")

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(self._entry)

    def get_source_stamp(self) -> str:
        return self._key

    def get_disambiguator(self) -> str:
        return "0"

    def ensure_cache_path(self) -> None:
        """Numba calls this just before it saves, and lets go of its compiler's lock just after."""
        _SAVING.stack.enter_context(cache_folders.writing(self._entry))


class _Saving(threading.local, event.Listener):
    """Closes the entry that this thread has written."""

    def __init__(self) -> None:
        self.stack = ExitStack()

    def on_start(self, event: event.Event) -> None:
        pass

    def on_end(self, event: event.Event) -> None:
        self.stack.close()


def _named_tuples(kinds: tuple[types.Type, ...]) -> Iterator[type]:
    for kind in kinds:
        if isinstance(kind, types.BaseNamedTuple):
            yield kind.instance_class  # type: ignore[attr-defined]
        if isinstance(kind, types.BaseTuple):
            yield from _named_tuples(kind.types)  # type: ignore[attr-defined]


_SAVING = _Saving()
event.register("numba:compiler_lock", _SAVING)  # type: ignore[no-untyped-call]
