"""Keeps glibc's allocator from holding freed memory. With any other C library it does nothing."""

import asyncio
import ctypes
import os
import platform
import time

_M_ARENA_MAX = -8  # from malloc.h
_LOOK_S = 5.0
_BUSY = 0.25  # of a core

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Call it before any thread starts. Jobs run on whichever thread is free, and each thread's
    own heap would stay as large as the largest job that it has had."""
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.getenv("GLIBC_TUNABLES", "")
    if _GLIBC and not is_chosen:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Give the heap's free pages back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


async def trim_after_busy_spells() -> None:
    """Never during one, in which the pages would at once be asked for again."""
    was_busy = True
    while True:
        before = time.process_time()
        await asyncio.sleep(_LOOK_S)
        is_busy = time.process_time() - before > _BUSY * _LOOK_S
        if was_busy and not is_busy:
            await asyncio.to_thread(trim)
        was_busy = is_busy
