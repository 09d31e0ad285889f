import asyncio
from threading import Event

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


def test_a_request_that_has_begun_is_finished_and_its_error_is_its_own(monkeypatch):
    monkeypatch.setattr(turn, "MAX_WAIT_S", 0.2)

    def slow():
        Event().wait(0.3)
        raise RefusalError(400, "its own")

    with pytest.raises(RefusalError, match="its own"):
        asyncio.run(turn.Turn().visit(slow))
