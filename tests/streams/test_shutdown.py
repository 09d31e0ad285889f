"""A process stops in bounded time, whatever its libraries do."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from freshrank.streams.kafka import waiting

STUCK = """
import asyncio, logging, sys, threading, time
from freshrank.streams import shutdown

logging.basicConfig()
shutdown.CLOSE_S = 0.5
shutdown.LINGER_S = 2

async def deaf():
    while True:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            pass

def asleep():
    time.sleep(600)

async def main(ending):
    ending.expect_roles()
    print(flush=True)
    await ending.requested.wait()
    if sys.argv[1] == "a task":
        await deaf()
    elif sys.argv[1] == "the loop":
        asleep()
    threading.Thread(target=asleep).start()
    ending.linger(ValueError("the cause") if sys.argv[1] == "a failure's thread" else None)

asyncio.run(main(shutdown.Shutdown()))
"""

# Every fetch fails once the signal has come, as when tokens expire, and then waits for a long time.
EXPIRING = """
import asyncio
from aiokafka import AIOKafkaConsumer
from freshrank.cli import main
stop = AIOKafkaConsumer.stop
async def stop_after_a_lost_connection(self):
    if self._fetcher:
        self._fetcher._retry_backoff = 600
        for link in list(self._client._conns.values()):
            link.close()
        await asyncio.sleep(0.05)
    await stop(self)
AIOKafkaConsumer.stop = stop_after_a_lost_connection
main()
"""


@pytest.mark.parametrize(
    ("stuck", "status", "named"),
    [
        ("a task", 1, "__main__.deaf"),
        ("the loop", 1, "in asleep"),
        ("a thread, after the last commit", 0, "in asleep"),
        ("a failure's thread", 1, "It had failed: the cause"),
    ],
)
def test_what_does_not_stop_is_named_and_left(stuck, status, named):
    command = [sys.executable, "-c", STUCK, stuck]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        log = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, named in log) == (status, True), log


@pytest.mark.parametrize("swallowed", [2, 5])
def test_a_task_is_cancelled_until_it_ends_or_else_named(swallowed, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_INSIST_S", 0.01)

    async def stubborn():
        for _ in range(swallowed):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def end():
        task = asyncio.create_task(stubborn())
        await asyncio.sleep(0)
        await waiting.cancel(task)
        return task.done()

    assert asyncio.run(end()) == (swallowed == 2) == ("stubborn" not in caplog.text)


def test_a_cancellation_that_a_library_raises_does_not_reach_whoever_closes_it():
    async def close():
        raise asyncio.CancelledError

    async def close_both():
        await waiting.close_within(1, close())
        await waiting.close_within(0.01, asyncio.Event().wait())
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(close_both()) == set()


def test_both_roles_stop_in_good_order_while_their_connections_fail(deployment):
    deployment.start(program=("-c", EXPIRING))
    deployment.client.impression("ann", ["a", "b"], ts=1000)
    deployment.wait_until_learned(2)
    deployment.stop_cleanly()
    assert deployment.log().endswith("Stopped.\n")
