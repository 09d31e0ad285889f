"""Two trainers and a standby as real processes, on the real broker. The events are simulated."""

import json
from collections import Counter

import pytest

from freshrank.errors import FreshrankError
from freshrank.streams.admin.commands import roll_back
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.trainer.role import TrainerRole
from tests.driver import small_settings
from tests.simulated_log import simulated_log, totals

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
