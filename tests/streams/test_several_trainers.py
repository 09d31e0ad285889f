"""Two trainers and a standby as real processes, on the real broker. The events are simulated."""

import asyncio
import gc
import json
import threading
import time
import weakref
from collections import Counter

import pytest

from freshrank.core.sharing.group import Ticket, TrainerLostError
from freshrank.core.sharing.leader import Leader
from freshrank.errors import FreshrankError
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.admin.commands import roll_back
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.trainer import leading
from freshrank.streams.trainer.role import TrainerRole
from tests.driver import small_settings
from tests.simulated_log import simulated_log, totals
from tests.trainer_sessions import TrainerSessions

LOG = simulated_log(4000)


def test_each_event_counts_once_through_a_rollback_and_kills_of_a_follower_and_the_leader(
    deployment,
):
    # No checkpoint is due, so each kill really sends the trainers back.
    deployment.common |= {"trainers": 2, "checkpoint_interval": "1h", "window": "3s"}
    deployment.common |= {"model": "dfn", "learned_retrieval": True}
    deployment.common["arms"] = json.dumps({"b": {"model": "ftrl", "share": 0}})
    deployment.common["checkpoints"] = deployment.folder / "checkpoints"
    names, parts = ["a", "b", "c"], list(LOG.iter_slices(1000))
    deployment.start("worker", role="worker")
    leader, *others = names
    deployment.start(leader, role="trainer")
    deployment.wait_for(lambda: "Trainer ready" in deployment.log(leader))
    for name in others:
        deployment.start(name, role="trainer")

    def follower(groups):
        """Of the group with that number, once it has formed."""

        def joined():
            lines = ((line, name) for name in names for line in deployment.log(name).splitlines())
            return sorted(one for one in lines if "Sharing the work" in one[0])[groups - 1 :]

        name = deployment.wait_for(joined)[0][1]
        deployment.wait_for(lambda: deployment.status().trainers == 2)
        return name

    def learn_some_of(part):
        before = deployment.status().learned.impressions
        deployment.send(parts[part])
        deployment.wait_for(lambda: deployment.status().learned.impressions > before)

    follower(1)
    deployment.send(parts[0])
    undone = deployment.wait_until_learned(*totals(parts[0])).learned.events
    roll_back(deployment.settings, None)

    killed = follower(2)
    learn_some_of(1)
    deployment.kill(killed)
    assert follower(3) != killed
    assert "since a trainer is lost" in deployment.log(leader)
    deployment.send(parts[2])
    assert deployment.wait_until_learned(*totals(LOG[1000:3000])).trainers == 2

    learn_some_of(3)
    deployment.kill(leader)
    deployment.wait_for(lambda: deployment.status().trainers == 1)
    status = deployment.wait_until_learned(*totals(LOG[1000:]))
    assert +Counter(status.skipped) == {"rolled_back": undone}
    assert status.log_loss < 0.65
    assert deployment.wait_for_list("u1").items
    deployment.stop_cleanly(*deployment.processes)


def test_a_leader_lets_go_of_its_model_when_it_has_lost_a_follower(
    broker, prefix, tmp_path, monkeypatch, caplog, request
):
    def lose(_):
        raise TrainerLostError("it has gone")

    async def run():
        async with TrainerSessions(broker.address, prefix, tmp_path, trainers=2) as sessions:
            first = await sessions.start()
            leader = weakref.ref(sessions.role._session._trainer)
            sessions.role._session._followers._call_roll(threading.Event())
            await sessions.until(lambda report: report.version > first.version)
            assert leader() is None

    monkeypatch.setattr(Leader, "call_roll", lose)
    caplog.set_level("ERROR", TrainerRole.__module__)  # or pytest would keep the logged error
    gc.disable()  # in `run`, a full collection may be hours away
    request.addfinalizer(gc.enable)
    asyncio.run(run())


def test_a_trainer_that_answers_and_never_joins_leaves_the_leader_time_to_learn(monkeypatch):
    monkeypatch.setattr(leading, "timeout_s", lambda _: 0.1)
    settings = small_settings(model="ftrl", learned_retrieval=False, trainers=2)
    leader = Leader(settings, Catalogue(settings.max_catalogue, settings.declared))
    followers = leading.Followers(settings, leader, 2)

    async def pause_before_a_meeting_that_fails():
        start = time.monotonic()
        while not await followers.have_come() and not followers._meeting:
            assert followers.stalls
            await asyncio.sleep(0.01)
        pause_s = time.monotonic() - start
        Ticket(followers._meeting.invitation, 1)
        assert await followers.have_come()
        await followers.begin()
        return pause_s

    pauses = [asyncio.run(pause_before_a_meeting_that_fails()) for _ in range(4)]
    assert pauses[2] > 0.1 and pauses[3] > 0.3 and leader.trainers == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"trainers": 3}, "at most the deployment's 2 partitions"),
        ({"unirec_apart": True}, "trainers of 2 or more"),
    ],
)
def test_trainers_that_cannot_have_a_share_are_refused(broker, prefix, tmp_path, given, message):
    settings = small_settings(kafka=broker.address, prefix=prefix, partitions=2, **given)
    with pytest.raises(FreshrankError, match=message):
        TrainerRole(settings, ensure_topics(settings), tmp_path)
