"""Mending and replacing the lists on `scores`, with a real worker and broker, and no trainer."""

import asyncio
import json

import pytest

from freshrank.core.serving import queue
from freshrank.core.serving.scorer import Scorer
from freshrank.streams.kafka.admin import admin_client, counts_of
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.layout import FORGET_HEADER, ensure_topics
from freshrank.streams.topics.scores import ScoresReader
from freshrank.streams.worker import upkeep, watch
from tests.rig import ITEMS, PARTITIONS, TOP_K, USERS
from tests.waiting import eventually


def without(planted, *items):
    return planted | {"items": [one for one in planted["items"] if one["item"] not in items]}


@pytest.mark.parametrize("scores_partitions", [PARTITIONS, 2, 6])
def test_a_removed_item_leaves_every_list_and_nothing_else_changes(make_rig, scores_partitions):
    rig = make_rig(scores_partitions)
    for user in USERS:
        rig.plant(user, ITEMS[10:18])  # replaced by the next, so never to be written again
    planted = {user: rig.plant(user, ITEMS[:8], version=7) for user in USERS}
    rig.plant("untouched", ITEMS[20:28])
    rig.plant("forgotten", ITEMS[:8])
    rig.sender.send(rig.topics.scores, "forgotten", None)
    rig.sender.send(rig.topics.scores, "junk", b"not a list")
    for item in "i0", "i10":
        rig.client.remove_item(item)
    others = {user for user in USERS if partition_of(user, PARTITIONS) == 2}

    async def work():
        async with rig.working(tasks=[0, 1]):
            before = len(rig.records)
            await rig.until(lambda: rig.holders("i0") == others)
            await rig.worker.assign({0, 1, 2})
            await rig.until(lambda: not rig.holders("i0"))
            rig.client.remove_item("i1")
            await rig.until(lambda: not rig.holders("i1"))
            assert sorted(user for _, user, _ in rig.records[before:]) == sorted(2 * USERS)

    asyncio.run(work())
    assert {user: rig.lists[user] for user in USERS} == {
        user: without(one, "i0", "i1") for user, one in planted.items()
    }


def test_own_lists_lose_a_removed_item_and_are_refilled_once_they_have_shrunk(make_rig):
    rig = make_rig(explore_share=0)
    for user in USERS:
        rig.client.impression(user, ["seen"])

    async def work():
        async with rig.working():
            await rig.until(lambda: len(rig.lists) == len(USERS))
            first, lists = rig.items_of("u0"), rig.lists
            assert rig.holders(first[0]) == set(USERS)
            rig.client.remove_item(first[0])
            await rig.until(lambda: not rig.holders(first[0]))
            assert rig.lists == {user: without(one, first[0]) for user, one in lists.items()}

            for item in first[1:3]:
                rig.client.remove_item(item)
            await rig.until(lambda: all(len(rig.items_of(user)) == TOP_K for user in USERS))
            assert not any(map(rig.holders, first[:3]))

            for item in ITEMS:  # nothing is left to rank
                rig.client.remove_item(item)
            await rig.until(lambda: not any(map(rig.items_of, USERS)))

    asyncio.run(work())


def test_a_list_that_lands_after_the_removal_loses_the_item_too(make_rig):
    rig = make_rig()
    rig.plant("early", ITEMS[:8])
    rig.client.remove_item("i0")

    async def work():
        async with rig.working():
            await rig.until(lambda: not rig.holders("i0"))
            late = rig.plant("late", ITEMS[:8])  # as from an owner that was frozen
            await rig.until(lambda: rig.lists.get("late") == without(late, "i0"))

    asyncio.run(work())


def test_a_mended_list_replaces_neither_a_newer_one_nor_a_tombstone(make_rig, monkeypatch):
    rig, read, asked = make_rig(), ScoresReader.read, set()
    monkeypatch.setattr(upkeep, "_LOOK_EVERY_S", 1e9)  # which would find the tombstone by luck
    for user in USERS:
        rig.plant(user, ITEMS[:8], version=7)
    rig.client.remove_item("i0")

    async def slow(self, wanted):
        asked.update(wanted)
        return {}

    async def work():
        async with rig.working():
            await rig.until(lambda: not rig.holders("i0"))
            await rig.until(lambda: not rig.worker._list_topics.has_work)
            monkeypatch.setattr(ScoresReader, "read", slow)
            rig.client.remove_item("i1")
            await rig.until(lambda: len(asked) == PARTITIONS)  # every old list is being fetched
            rig.client.click("u1", "i5")
            await rig.until(lambda: rig.lists["u1"]["model_version"] == 0)
            rig.sender.send(rig.topics.users, "u0", None, [(FORGET_HEADER, b"")])
            await rig.until(lambda: rig.lists["u0"] is None)
            monkeypatch.setattr(ScoresReader, "read", read)
            await rig.until(lambda: not rig.holders("i1"))

    asyncio.run(work())
    assert rig.lists["u0"] is None
    assert rig.lists["u1"]["model_version"] == 0


def test_a_dislike_that_a_crash_left_unanswered_leaves_its_list(make_rig):
    rig = make_rig()
    for user in USERS:
        rig.client.dislike(user, "i3")

    async def work():
        async with rig.working():
            await rig.until(lambda: len(rig.lists) == len(USERS))
            await rig.until_stored()
        # The state holds the dislikes, and nothing but these lists tells that they are unanswered.
        for user in USERS:
            rig.plant(user, ITEMS[:8], version=7)
        async with rig.working():
            await rig.until(lambda: all(one["model_version"] == 0 for one in rig.lists.values()))

    asyncio.run(work())
    assert not rig.holders("i3")


def test_a_worker_with_no_time_for_impressions_still_serves_clicks_newcomers_and_rules(
    make_rig, monkeypatch
):
    rig = make_rig(lists={"max_repeats": 1})
    monkeypatch.setattr(queue.RoundBudget, "users_in", lambda *_: 0)
    monkeypatch.setitem(queue._KEPT, queue.Cause.SHOWN, 0)
    monkeypatch.setattr(queue, "OVERDUE_AFTER_S", 0)
    planted = {user: rig.plant(user, ITEMS[:9], version=7) for user in ("u0", "u1")}
    rig.client.remove_item("i8")

    def overdue():
        tasks = rig.worker._tasks.values()
        return sum(task._report(task.inputs._committed).overdue_for_lists for task in tasks)

    async def work():
        async with rig.working():
            await rig.until(lambda: not rig.holders("i8") and not rig.worker._list_topics.has_work)
            for user in "u0", "u1", "new":
                rig.client.impression(user, ["i0"])
            await rig.until(lambda: "new" in rig.lists and not rig.holders("i0"))
            assert overdue() == 2
            rig.client.click("u1", "i0")
            await rig.until(lambda: rig.lists["u1"]["model_version"] == 0)
            assert overdue() == 1

    asyncio.run(work())
    assert rig.lists["u0"] == without(planted["u0"], "i0", "i8")


def test_users_whom_a_crash_left_without_a_list_get_one(make_rig, monkeypatch):
    rig = make_rig()
    monkeypatch.setattr(watch, "REFRESHED_AT_ONCE", 3)
    rig.client.user("never seen", {"age": 30})
    for user in USERS:
        rig.client.impression(user, ["seen"])
    planted = rig.plant("u0", ITEMS[:8], version=7)

    async def work():
        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "knows_items", False)  # so that all are still waiting
            async with rig.working():
                await rig.until_stored()
        async with rig.working():
            assert rig.lists.keys() == {"u0"}
            await rig.until(lambda: len(rig.lists) >= len(USERS))

    asyncio.run(work())
    assert rig.lists.keys() == set(USERS) and rig.lists["u0"] == planted


def test_outdated_lists_are_made_anew_for_the_most_recently_active_first(make_rig, monkeypatch):
    rig = make_rig()
    monkeypatch.setattr(watch, "REFRESHED_AT_ONCE", 2)

    async def work():
        await rig.store_users([*USERS, "current"])
        for as_of, user in enumerate([*USERS, "retired"], 1):
            rig.plant(user, ITEMS[:8], version=4, as_of=as_of)
        rig.plant("current", ITEMS[:8], version=5)
        async with rig.working():
            before, replica = len(rig.records), rig.worker._model.replica
            replica.bundle.version, replica.outdates = 6, 5
            await rig.until(lambda: all(rig.lists[user]["model_version"] == 6 for user in USERS))
            await rig.until(lambda: rig.lists["retired"] is None)
            return rig.records[before:]

    written = asyncio.run(work())
    assert len(written) == len(USERS) + 1
    for number in range(PARTITIONS):
        order = [USERS.index(user) for at, user, value in written if at == number and value]
        assert max(order) in order[:2] and min(order) in order[-2:]


def test_lists_on_a_re_created_topic_are_watched(make_rig):
    rig = make_rig()
    for user in 3 * USERS:
        rig.plant(user, ITEMS[:8], version=7)
    rig.client.remove_item("i0")

    async def work():
        async with rig.working():
            await rig.until(lambda: not rig.holders("i0"))
            with admin_client(rig.settings) as admin:
                admin.delete_topics([rig.topics.scores])
                while admin.describe_topics([rig.topics.scores])[0]["partitions"]:
                    await asyncio.sleep(0.1)
            ensure_topics(rig.settings)
            rig.records.clear()
            for user in USERS:
                rig.client.click(user, "i5")
            await rig.until(lambda: len(rig.lists) == len(USERS))
            rig.client.remove_item(item := rig.items_of("u0")[0])
            await rig.until(lambda: not rig.holders(item))

    asyncio.run(work())


def test_a_list_left_behind_by_a_grown_topic_is_withdrawn_and_made_anew(make_rig):
    rig = make_rig()
    asyncio.run(rig.store_users(USERS))
    for user in USERS:
        rig.plant(user, ITEMS[:8], version=7)
    rig.flush()
    with admin_client(rig.settings) as admin:
        admin.create_partitions({rig.topics.scores: 2 * PARTITIONS})
        eventually(lambda: counts_of(admin, [rig.topics.scores])[rig.topics.scores] > PARTITIONS)

    def standing():
        latest = {(number, user): value for number, user, value in rig.records}
        return {place: value for place, value in latest.items() if value}

    async def work():
        async with rig.working():
            await rig.until_stored()
            rig.client.remove_item("i0")
            homes = {(partition_of(user, 2 * PARTITIONS), user) for user in USERS}
            await rig.until(
                lambda: (
                    standing().keys() == homes
                    and '"i0"' not in json.dumps(list(standing().values()))
                )
            )

    asyncio.run(work())
