"""What stands on `scores` for idle users, with real processes and simulated events."""

import shutil
from functools import partial

import msgspec

from freshrank.messages import Ranking
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.control import read_control
from tests.simulated_log import simulated_log, totals
from tests.web.calls import call


def standing(deployment):
    latest = {
        record.key: record.value for record in read(deployment.settings, deployment.topics.scores)
    }
    return [msgspec.json.decode(value, type=Ranking) for value in latest.values() if value]


def test_untrained_lists_and_removed_items_go_through_kills_and_a_lost_disk(deployment):
    log = simulated_log(3000)
    users = log["user"].n_unique()
    for item in log["item"].unique():
        deployment.client.item(item, {})
    deployment.send(log)
    deployment.start("worker", role="worker")
    deployment.wait_for(lambda: deployment.status().users == users == len(standing(deployment)))
    deployment.wait_for(lambda: not deployment.status().lag)
    assert {one.model_version for one in standing(deployment)} == {0}
    deployment.kill("worker")
    shutil.rmtree(deployment.folder / "worker")

    deployment.start("trainer", role="trainer")
    deployment.start("worker", role="worker")
    deployment.wait_until_learned(*totals(log))

    def all_are_trained():
        outdated = read_control(deployment.settings).trainer.outdated
        lists = standing(deployment)
        is_final = 2 * outdated.impressions > len(log)
        return is_final and all(one.model_version >= outdated.below for one in lists) and lists

    lists = deployment.wait_for(all_are_trained)
    assert len(lists) == users
    assert max(entry.p_dislike for one in lists for entry in one.items) < 0.4  # untrained is .5

    # A trainer serves no items itself, and passes the question to a worker.
    similar = partial(call, deployment.url("trainer"), f"/items/{log['item'][0]}/similar")
    assert len(deployment.wait_for(lambda: similar().json.get("items"))) == 10

    def holders(item):
        return [one for one in standing(deployment) if item in [e.item for e in one.items]]

    for is_killed in False, True:
        item = standing(deployment)[0].items[0].item
        if is_killed:
            deployment.kill("worker")
        deployment.client.remove_item(item)
        deployment.client.flush()
        if is_killed:
            assert holders(item)
            deployment.start("worker", role="worker")
        deployment.wait_for(lambda item=item: not holders(item))
    assert len(standing(deployment)) == users
