"""The end of a `run` process: the signals that ask for it, and the deadline that enforces it.

State is safe after `kill -9`, so a process that cannot stop in good order just exits.
"""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading

from freshrank.streams.kafka.waiting import await_chain

CLOSE_S = 45  # for the roles to commit; the files in deploy/ allow a minute
LINGER_S = 5  # for the libraries' tasks and threads, once nothing is left to commit

_log = logging.getLogger(__name__)


class Shutdown:
    """Handles SIGINT and SIGTERM from its creation until the process has ended.

    The handlers and the deadline need no event loop, since a library may be blocking it.
    """

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._deadline: threading.Timer | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def expect_roles(self) -> None:
        """From now on a signal sets `requested`. Until now, there was nothing to save."""
        self._loop = asyncio.get_running_loop()

    def begin(self) -> None:
        """Start the time that the roles have to close, unless it is running."""
        if self._deadline is None:
            self._exit_in(CLOSE_S, 1, "The next start goes on from the last commit.")

    def linger(self, failure: BaseException | None) -> None:
        """The roles have closed, so whatever still runs no longer decides the exit status."""
        outcome = f"It had failed: {failure}" if failure else "Nothing is lost."
        self._exit_in(LINGER_S, int(failure is not None), outcome)

    def _on_signal(self, *_: object) -> None:
        if self._deadline is not None:
            return
        if self._loop is None:
            self.linger(None)
            sys.exit(0)
        self.begin()
        self._loop.call_soon_threadsafe(self.requested.set)

    def _exit_in(self, seconds: float, status: int, outcome: str) -> None:
        if self._deadline:
            self._deadline.cancel()
        # This one fires even if native code holds the interpreter's lock.
        faulthandler.dump_traceback_later(seconds + LINGER_S, exit=True)
        self._deadline = threading.Timer(seconds, self._exit, (seconds, status, outcome))
        self._deadline.daemon = True
        self._deadline.start()

    def _exit(self, seconds: float, status: int, outcome: str) -> None:
        tasks = asyncio.all_tasks(self._loop) if self._loop else ()
        _log.log(
            logging.ERROR if status else logging.WARNING,
            "Exiting without these tasks and threads, which did not stop within %g s. %s\n%s",
            *(seconds, outcome, "\n".join(sorted(set(map(await_chain, tasks))))),
        )
        faulthandler.dump_traceback()
        os._exit(status)
