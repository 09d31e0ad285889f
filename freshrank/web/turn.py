"""One thread for all that touches a shell's state, so that a request never races with learning."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from freshrank.web.replies import RefusalError

MAX_WAITING = 64
MAX_WAIT_S = 2.0
MAX_AHEAD = 8  # requests that a step of the shell may have to wait for, so that no flood starves it

Result = TypeVar("Result")


class Turn:
    """Jobs run one at a time, in the order asked. While the shell waits for Kafka it has no job
    here, so a request waits for neither a fetch nor a commit."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "turn")
        self._places = asyncio.Semaphore(MAX_AHEAD)
        self._visitors = 0

    async def take(self, job: Callable[[], Result]) -> Result:
        """For the shell's own work, which is never refused."""
        result = await asyncio.wrap_future(self._thread.submit(job))
        if self._visitors:  # they have waited once, and need not also share the GIL with the shell
            await self.wait()
        return result

    async def visit(self, job: Callable[[], Result]) -> Result:
        """For a request, which is refused rather than left to queue."""
        if self._visitors >= MAX_WAITING:
            raise RefusalError(503, f"{MAX_WAITING} requests are already waiting for this worker")
        self._visitors += 1
        queued: Future[Result] | None = None
        try:
            async with asyncio.timeout(MAX_WAIT_S), self._places:
                queued = self._thread.submit(job)
                return await asyncio.wrap_future(queued)
        except TimeoutError:
            if queued is None or queued.cancel():
                busy = f"this worker has been busy for over {MAX_WAIT_S:g} s"
                raise RefusalError(503, busy) from None
            return await asyncio.wrap_future(queued)  # it has begun, so it may as well be used
        finally:
            self._visitors -= 1

    async def wait(self) -> None:
        """Until every job asked for so far is over."""
        await asyncio.wrap_future(self._thread.submit(lambda: None))
