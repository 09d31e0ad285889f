"""Waiting for tasks, and ending them whatever the libraries in them do with a cancellation.

aiokafka and Faust swallow cancellations, and also raise them in callers that nobody cancelled. So
a task is cancelled until it ends, and a client is closed in a task of its own.
"""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_INSIST_S, _ATTEMPTS = 1.0, 5
_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


def run_apart(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Block until it has run, on a loop of its own: the caller may be inside one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def finish_all(steps: Iterable[Awaitable[None]]) -> None:
    """Let every step finish before raising, so that none outlives what it works on."""
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """End these tasks and drop their outcomes. One that will not end is named, and left behind."""
    left = {task for task in tasks if task}
    for task in left:
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    for _ in range(_ATTEMPTS):
        if not (left := {task for task in left if task.cancel()}):
            return
        _, left = await asyncio.wait(left, timeout=_INSIST_S)
    for task in left:
        _log.warning("Going on without a task that does not end: %s", await_chain(task))


async def close_within(seconds: float, closing: Coroutine[Any, Any, object]) -> None:
    """Give a library's `closing` so long. Nothing that it raises is of use to the caller."""
    task = asyncio.create_task(closing)
    await asyncio.wait([task], timeout=seconds)
    await cancel(task)


def await_chain(task: asyncio.Task[Any]) -> str:
    """The calls in which a task waits, the outermost first."""
    calls = []
    step: object = task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        calls.append(f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}:{frame.f_lineno}")
        step = getattr(step, "cr_await", None)
    return " > ".join(calls)
