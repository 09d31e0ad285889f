import asyncio
from threading import Event, get_ident

import pytest

from freshrank.web import turn
from freshrank.web.replies import RefusalError


def test_requests_wait_for_the_shell_and_are_refused_past_the_limits(monkeypatch):
    monkeypatch.setattr(turn, "MAX_WAIT_S", 0.05)
    done, release = [], Event()

    async def crowd():
        one = turn.Turn()
        busy = asyncio.create_task(one.take(release.wait))
        visits = [one.visit(lambda: done.append("late")) for _ in range(turn.MAX_WAITING + 1)]
        refusals = await asyncio.gather(*visits, return_exceptions=True)
        release.set()
        await busy
        await one.visit(lambda: done.append("afterwards"))
        return [str(refusal) for refusal in refusals]

    *waited, turned_away = asyncio.run(crowd())
    assert set(waited) == {"this worker has been busy for over 0.05 s"}
    assert turned_away == "64 requests are already waiting for this worker"
    assert done == ["afterwards"]


def test_a_flood_of_requests_cannot_starve_the_shell():
    done, release = [], Event()

    def request():
        release.wait()
        done.append("request")

    async def flood():
        one = turn.Turn()
        requests = asyncio.gather(*(one.visit(request) for _ in range(40)))
        await asyncio.sleep(0)
        shell = asyncio.create_task(one.take(lambda: done.append("shell")))
        await asyncio.sleep(0)
        release.set()
        await asyncio.gather(requests, shell)

    asyncio.run(flood())
    assert (done.index("shell"), len(done)) == (turn.MAX_AHEAD, 41)


def test_a_request_that_has_begun_is_finished_and_its_error_is_its_own(monkeypatch):
    monkeypatch.setattr(turn, "MAX_WAIT_S", 0.2)

    def slow():
        Event().wait(0.3)
        raise RefusalError(400, "its own")

    with pytest.raises(RefusalError, match="its own"):
        asyncio.run(turn.Turn().visit(slow))


def test_brief_jobs_and_a_lone_request_need_no_thread():
    async def threads():
        one = turn.Turn()
        many = turn.FEW_RECORDS + 1
        asked = one.take_briefly(get_ident), one.visit(get_ident), one.take_for(many, get_ident)
        return [await job == get_ident() for job in asked]

    assert asyncio.run(threads()) == [True, True, False]


def test_a_request_on_its_way_goes_before_the_next_brief_job():
    done = []

    async def both():
        one = turn.Turn()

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
        one = turn.Turn()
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
        one, tasks = turn.Turn(), []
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
        one = turn.Turn()
        await asyncio.gather(
            one.visit(lambda: done.append("request")), one.take(lambda: done.append("shell"))
        )

    asyncio.run(both())
    assert done == ["request", "shell"]
