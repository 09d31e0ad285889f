import asyncio
from threading import Event, get_ident

import pytest

from freshrank.runtime import executor
from freshrank.runtime.http_error import HttpError


def test_requests_wait_for_the_shell_and_are_refused_past_the_limits(monkeypatch):
    monkeypatch.setattr(executor, "MAX_WAIT_S", 0.05)
    done, begun, release = [], Event(), Event()

    async def crowd():
        one = executor.SerialExecutor()
        busy = asyncio.create_task(one.take(lambda: (begun.set(), release.wait())))
        await asyncio.to_thread(begun.wait)
        visits = [one.visit(lambda: done.append("late")) for _ in range(executor.MAX_WAITING + 1)]
        refusals = await asyncio.gather(*visits, return_exceptions=True)
        release.set()
        await busy
        await one.visit(lambda: done.append("afterwards"))
        return [str(refusal) for refusal in refusals]

    *waited, turned_away = asyncio.run(crowd())
    assert set(waited) == {"this worker has been busy for over 0.05 s"}
    assert turned_away == "64 requests are already waiting for this worker"
    assert done == ["afterwards"]


class Bench:
    """An executor on a clock that only its jobs move."""

    def __init__(self):
        self.now, self.done = 0.0, []
        self.executor = executor.SerialExecutor(lambda: self.now)

    def job(self, name, ms):
        def run():
            self.now += ms / 1000
            self.done.append(name)

        return run

    def under_a_flood(self, shell, request_ms):
        async def caller():
            while True:
                await self.executor.visit(self.job("request", request_ms))

        async def both():
            callers = [asyncio.create_task(caller()) for _ in range(8)]
            await shell()
            for one in callers:
                one.cancel()

        asyncio.run(both())


@pytest.mark.parametrize("request_ms", [1, 3, 30])
@pytest.mark.parametrize("how", ["take", "take_briefly"])
def test_a_flood_of_requests_gets_a_third_of_a_busy_shells_time(how, request_ms):
    bench = Bench()

    async def shell():
        for _ in range(300):
            await getattr(bench.executor, how)(bench.job("shell", 4))

    bench.under_a_flood(shell, request_ms)
    assert bench.done.count("request") * request_ms == pytest.approx(300 * 4 / 2, abs=45)


def test_a_flood_gets_the_time_that_the_shell_leaves_and_owes_nothing_for_it():
    bench = Bench()

    async def shell():
        while len(bench.done) < 100:  # as if it waited for Kafka
            await asyncio.sleep(0)
        bench.done.clear()
        for _ in range(2):
            await bench.executor.take_briefly(bench.job("shell", 1))

    bench.under_a_flood(shell, request_ms=4)
    assert bench.done == ["request"] * 3 + ["shell"] * 2  # 10 ms of credit, and no more


def test_a_flood_does_not_come_between_the_passes_that_bring_a_reply_from_kafka():
    bench = Bench()

    async def shell():
        for _ in range(10):
            await asyncio.sleep(0)

    bench.under_a_flood(shell, request_ms=4)
    assert bench.done == []


def test_requests_within_their_share_always_go_first():
    bench = Bench()

    async def alternate():
        for _ in range(50):
            shell = bench.executor.take_briefly(bench.job("shell", 8))
            await asyncio.gather(shell, bench.executor.visit(bench.job("request", 3)))

    asyncio.run(alternate())
    assert bench.done == ["request", "shell"] * 50


def test_a_request_that_has_begun_is_finished_and_its_error_is_its_own(monkeypatch):
    monkeypatch.setattr(executor, "MAX_WAIT_S", 0.2)

    def slow():
        Event().wait(0.3)
        raise HttpError(400, "its own")

    with pytest.raises(HttpError, match="its own"):
        asyncio.run(executor.SerialExecutor().visit(slow))


def test_brief_jobs_and_a_lone_request_need_no_thread():
    async def threads():
        one = executor.SerialExecutor()
        many = executor.FEW_RECORDS + 1
        asked = one.take_briefly(get_ident), one.visit(get_ident), one.take_for(many, get_ident)
        return [await job == get_ident() for job in asked]

    assert asyncio.run(threads()) == [True, True, False]


def test_a_request_on_its_way_goes_before_the_next_brief_job():
    done = []

    async def both():
        one = executor.SerialExecutor()

        async def request():
            for _ in range(5):  # as through the HTTP server
                await asyncio.sleep(0)
            await one.visit(lambda: done.append("request"))

        await asyncio.gather(one.take_briefly(lambda: done.append("shell")), request())

    asyncio.run(both())
    assert done == ["request", "shell"]


def test_nothing_runs_beside_a_job_whose_caller_was_cancelled():
    done, begun, release = [], Event(), Event()

    def long():
        begun.set()
        release.wait()
        done.append("long")

    async def cancel():
        one = executor.SerialExecutor()
        caller = asyncio.create_task(one.take(long))
        await asyncio.to_thread(begun.wait)
        caller.cancel()
        later = asyncio.gather(
            one.visit(lambda: done.append("request")),
            one.take_briefly(lambda: done.append("shell")),
        )
        for _ in range(100):
            await asyncio.sleep(0)
        release.set()
        await later

    asyncio.run(cancel())
    assert done[0] == "long" and len(done) == 3


def test_a_request_that_comes_during_a_long_job_goes_before_the_next_brief_one():
    done, release = [], Event()

    async def three():
        one, tasks = executor.SerialExecutor(), []
        for job in (
            one.take(release.wait),
            one.take_briefly(lambda: done.append("shell")),
            one.visit(lambda: done.append("request")),
        ):
            tasks.append(asyncio.create_task(job))
            for _ in range(100):
                await asyncio.sleep(0)
        release.set()
        await asyncio.gather(*tasks)

    asyncio.run(three())
    assert done == ["request", "shell"]


def test_a_request_that_has_come_in_is_not_passed_by_a_long_job():
    done = []

    async def both():
        one = executor.SerialExecutor()
        await asyncio.gather(
            one.visit(lambda: done.append("request")), one.take(lambda: done.append("shell"))
        )

    asyncio.run(both())
    assert done == ["request", "shell"]
