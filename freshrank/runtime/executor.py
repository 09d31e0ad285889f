"""Runs all that touches a shell's state in series, so that no request races with learning."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from freshrank.runtime.http_error import HttpError

MAX_WAITING = 64
MAX_WAIT_S = 2.0
REQUEST_SHARE = 1 / 3  # of the time during which the shell has work too
MAX_CREDIT_S = 0.01  # how far requests may run ahead of that share
MAX_DEBT_S = 0.05  # the most that one long request is charged
FEW_RECORDS = 500
_PASSES = 6  # of the event loop; a request, or a reply from Kafka, needs five from its socket

Result = TypeVar("Result")


class SerialExecutor:
    """A scheduler that runs a shell's jobs and its HTTP requests one at a time.

    Requests go first while they have credit, and the shell otherwise. While the shell waits for
    Kafka it has no job here, and requests cost no credit.

    The shell's long jobs run on a thread. All others run on the event loop: two busy threads would
    pass the GIL back and forth at every system call and every kernel.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "serial")
        self._is_taken = False  # by a job on the thread
        self._changed = asyncio.Event()
        self._door = asyncio.Lock()  # requests go in the order of their arrival
        self._visitors = self._steps = 0  # requests, and jobs of the shell, that are not over
        self._credit_s, self._credited_at = MAX_CREDIT_S, clock()

    async def take(self, job: Callable[[], Result]) -> Result:
        """For the shell's own work, which is never refused."""
        async with self._step():
            self._is_taken = True
            running = asyncio.get_running_loop().run_in_executor(self._thread, job)
            running.add_done_callback(self._release)
            return await asyncio.shield(running)  # it runs on, even if its caller is cancelled

    async def take_briefly(self, job: Callable[[], Result]) -> Result:
        """For such work that takes milliseconds."""
        async with self._step():
            return job()

    async def take_for(self, records: int, job: Callable[[], Result]) -> Result:
        """For such work that takes longer the more records it has."""
        return await (self.take_briefly if records <= FEW_RECORDS else self.take)(job)

    async def visit(self, job: Callable[[], Result]) -> Result:
        """For a request, which is refused rather than left to queue."""
        if self._visitors >= MAX_WAITING:
            raise HttpError(503, f"{MAX_WAITING} requests are already waiting for this worker")
        self._visitors += 1
        try:
            async with asyncio.timeout(MAX_WAIT_S), self._door:
                await asyncio.sleep(0)  # so that all of a crowd are counted
                if self._visitors > 1:  # a reply from Kafka must not wait for one in every pass
                    await _let_others_run(2 * _PASSES)
                while self._is_taken or (self._steps and self._credit() <= 0):
                    await self._changed.wait()
                return self._charged(job)
        except TimeoutError:
            busy = f"this worker has been busy for over {MAX_WAIT_S:g} s"
            raise HttpError(503, busy) from None
        finally:
            self._visitors -= 1
            self._announce()

    async def wait(self) -> None:
        """Until no job is running."""
        while self._is_taken:
            await self._changed.wait()

    @asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        self._steps += 1
        try:
            await _let_others_run(_PASSES)
            while self._is_taken or (self._visitors and self._credit() > 0):
                if not self._is_taken:
                    self._announce()  # a request may have been waiting for that credit
                await self._changed.wait()
            yield
        finally:
            self._steps -= 1
            self._announce()

    def _credit(self) -> float:
        """It grows with all time that is not spent on requests."""
        now = self._clock()
        earned_s = (now - self._credited_at) * REQUEST_SHARE / (1 - REQUEST_SHARE)
        self._credit_s, self._credited_at = min(self._credit_s + earned_s, MAX_CREDIT_S), now
        return self._credit_s

    def _charged(self, job: Callable[[], Result]) -> Result:
        credit_s = self._credit()
        try:
            return job()
        finally:
            started, self._credited_at = self._credited_at, self._clock()
            if self._steps:
                self._credit_s = max(credit_s - (self._credited_at - started), -MAX_DEBT_S)

    def _release(self, _: object) -> None:
        self._is_taken = False
        self._announce()

    def _announce(self) -> None:
        """Wake all who wait, to look again."""
        self._changed.set()
        self._changed.clear()


async def _let_others_run(passes: int) -> None:
    for _ in range(passes):
        await asyncio.sleep(0)
