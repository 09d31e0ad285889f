"""All that touches a shell's state takes turns, so that a request never races with learning."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from freshrank.web.replies import RefusalError

MAX_WAITING = 64
MAX_WAIT_S = 2.0
MAX_AHEAD = 8  # requests that a step of the shell may have to wait for, so that no flood starves it
FEW_RECORDS = 500
_MAX_PASSES = 12  # of the event loop; a request needs about five from its socket to its reply

Result = TypeVar("Result")


class Turn:
    """Jobs run one at a time, in the order asked. While the shell waits for Kafka it has no job
    here, so a request waits for neither a fetch nor a commit.

    Long jobs, and any that have to wait, run on a thread. The others run on the event loop: two
    busy threads would pass the GIL back and forth at every system call and every kernel.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "turn")
        self._submitted: list[Future[Any]] = []
        self._places = asyncio.Semaphore(MAX_AHEAD)
        self._visitors = 0

    async def take(self, job: Callable[[], Result]) -> Result:
        """For the shell's own work, which is never refused."""
        if self._visitors:  # one that has just come in is about to begin
            await asyncio.sleep(0)
        result = await asyncio.wrap_future(self._submit(job))
        if self._visitors:  # they have waited once, and need not also share the GIL with the shell
            await self.wait()
        return result

    async def take_briefly(self, job: Callable[[], Result]) -> Result:
        """For such work that takes milliseconds. Requests that have come in go first."""
        await _let_others_run()
        if self._unfinished() and not self._visitors:  # queued now, it would pass the next request
            await self.wait()
            await _let_others_run()
        return await self.take(job) if self._unfinished() else job()

    async def take_for(self, records: int, job: Callable[[], Result]) -> Result:
        """For such work that takes longer the more records it has."""
        return await (self.take_briefly if records <= FEW_RECORDS else self.take)(job)

    async def visit(self, job: Callable[[], Result]) -> Result:
        """For a request, which is refused rather than left to queue."""
        if self._visitors >= MAX_WAITING:
            raise RefusalError(503, f"{MAX_WAITING} requests are already waiting for this worker")
        self._visitors += 1
        queued: Future[Result] | None = None
        try:
            await asyncio.sleep(0)  # so that all of a crowd are counted
            if self._visitors == 1 and not self._unfinished():
                return job()
            async with asyncio.timeout(MAX_WAIT_S), self._places:
                queued = self._submit(job)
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
        if self._unfinished():
            await asyncio.wrap_future(self._submit(lambda: None))

    def _submit(self, job: Callable[[], Result]) -> Future[Result]:
        future = self._thread.submit(job)
        self._submitted = [*self._unfinished(), future]
        return future

    def _unfinished(self) -> list[Future[Any]]:
        """A job that has begun runs on, even if its caller was cancelled."""
        self._submitted = [future for future in self._submitted if not future.done()]
        return self._submitted


async def _let_others_run() -> None:
    """Until the loop has nothing else to do at once. It has no public way to say so."""
    loop = asyncio.get_running_loop()
    for _ in range(_MAX_PASSES):
        await asyncio.sleep(0)
        if not getattr(loop, "_ready", True):
            return
