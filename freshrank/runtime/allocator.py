"""Gives back memory that the process no longer uses. Without glibc it does nothing."""

import asyncio
import ctypes
import os
import platform
import resource
import time

_M_ARENA_MAX = -8  # from malloc.h
_LOOK_S, _LOOKS_IN_A_SPELL = 1.0, 5
_BUSY = 0.25  # of a core
_GROWTH_KB = 16 << 10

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


async def keep_trimmed() -> None:
    """Trim after each busy spell. During one the pages would soon be asked for again, so there it
    is done only when the process has grown past its greatest size so far."""
    was_busy, trimmed_at_kb = True, _peak_kb()
    while _GLIBC:
        before = time.process_time()
        for _ in range(_LOOKS_IN_A_SPELL):
            await asyncio.sleep(_LOOK_S)
            if _peak_kb() > trimmed_at_kb + _GROWTH_KB:
                trimmed_at_kb = _peak_kb()
                await asyncio.to_thread(trim)
        is_busy = time.process_time() - before > _BUSY * _LOOK_S * _LOOKS_IN_A_SPELL
        if was_busy and not is_busy:
            await asyncio.to_thread(trim)
        was_busy = is_busy


def _peak_kb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
