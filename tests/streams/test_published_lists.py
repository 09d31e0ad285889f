"""What stands on `scores` for idle users, with real processes and simulated events."""

import json
import shutil
from collections import Counter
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
    check_arms(deployment)


def check_arms(deployment):
    """The worker knows of them only from the trainer, and is down when they first appear."""

    def by_user():
        return {one.user: one for one in standing(deployment)}

    def have_moved():
        now, expected = by_user(), {user: deployment.client.arm(user) for user in before}
        is_done = all((now[user].arm or "control") == arm for user, arm in expected.items())
        return is_done and {*expected.values()} == {"control", "b", "nightly"} and now

    deployment.kill("worker")
    before = by_user()
    barred = Counter(e.item for one in before.values() for e in one.items).most_common(1)[0][0]
    deployment.stop_cleanly("trainer")
    arms = {"b": {"lists": {"where": f"item.id <> '{barred}'"}, "share": 0.3}}
    arms["nightly"] = {"external": True, "share": 0.3}
    deployment.start("trainer", role="trainer", arms=json.dumps(arms))
    deployment.wait_for(lambda: read_control(deployment.settings).trainer.assignment.serving)
    deployment.start("worker", role="worker", list_refresh_rate=0)  # so that no list comes due
    first = deployment.wait_for(have_moved)
    for user, one in first.items():
        asked = call(deployment.url("worker"), f"/users/{user}/scores").json
        assert asked["arm"] == (one.arm or "control")
        assert asked.get("external", False) == one.external == (not one.items)
        assert one.external == (one.arm == "nightly")
        assert one.arm != "b" or barred not in [entry.item for entry in one.items]
        assert (one == before[user]) == (asked["arm"] == "control")
    for stranger in map(str, range(10)):
        arm = deployment.client.arm(stranger)
        expected = {"user": stranger, "arm": arm, "external": arm == "nightly"}
        assert call(deployment.url("worker"), f"/users/{stranger}/arm").json == expected

    gone = next(one for one in first.values() if one.arm == "b").items[0].item
    deployment.client.remove_item(gone)
    deployment.wait_for(lambda: gone not in {e.item for o in by_user().values() for e in o.items})
    assert {user: one.arm for user, one in by_user().items()} == {
        user: one.arm for user, one in first.items()
    }
