"""Keeps Ctrl-C out of work that must not be left half done."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_log = logging.getLogger(__name__)


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Python's handler of a first SIGINT or SIGTERM until the block ends, but not a second.

    Handlers run only on the main thread, so on any other there is nothing to hold.
    """
    is_main = threading.current_thread() is threading.main_thread()
    stopping: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {number: own for number in stopping if callable(own := signal.getsignal(number))}
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number in held:
            held.remove(number)
            handlers[number](number, frame)
        else:
            held.append(number)
            _log.warning(
                "Stopping when this call ends. Interrupt again to stop at once, after which this "
                "Learner cannot learn or be saved."
            )

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            handlers[number](number, None)
