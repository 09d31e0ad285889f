"""Surfaces, their rules, default lists and refreshes, with a real worker and broker."""

import asyncio
import time
from types import SimpleNamespace

from freshrank.config.saving import with_changes
from freshrank.schema.assignment import Assignment
from freshrank.schema.queries import Recommend
from freshrank.streams.admin.status import read_status
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.layout import FORGET_HEADER
from tests.rig import ITEMS, PARTITIONS, TOP_K, USERS

RULES = {"where": "item.stock > 0 AND item.min_age <= user.age"}
RAIL = {"max_age": "1h", "max_per": {"author": 1}, "top_k": 4}
HOUR_S = 3600


def test_rules_bind_the_waiting_lists_of_every_surface_through_restarts(make_rig):
    rig = make_rig(lists=RULES, surfaces={"rail": RAIL}, explore_share=0)
    rail, defaults = rig.topics.scores_of("rail"), rig.topics.default_scores
    catalogue, users = {}, USERS[:9]

    def describe(item, **changed):
        usual = {"stock": 1, "min_age": 18 * (ITEMS.index(item) % 2), "author": item}
        catalogue[item] = catalogue.get(item, usual) | changed
        rig.client.item(item, catalogue[item])

    def held(topic, key):
        return [entry["item"] for entry in (rig.others.get((topic, key)) or {}).get("items", [])]

    def rails():
        return [*(held(rail, user) for user in users), held(defaults, "rail")]

    def are_full():
        sizes = {len(rig.items_of(user)) for user in users}, set(map(len, rails()))
        return sizes == ({TOP_K}, {4})

    def ages_of(user):
        return {catalogue[item]["min_age"] for item in rig.items_of(user)}

    def working():
        return rig.working(also=[rail, defaults])

    async def changes_while_running():
        await rig.until(lambda: are_full() and (defaults, "default") in rig.others)
        # Attributes alone bring a list. The impression's must not come amid the changes below.
        await rig.until(lambda: all(rig.lists[user]["as_of"] for user in users))
        assert rig.others[defaults, "default"]["items"] == []  # nobody has no age

        sold, (kept, twin, old, _) = rig.items_of("u0")[0], held(rail, "u0")
        assert ages_of("u1") == {0, 18} and old in held(defaults, "rail")
        describe(sold, stock=0)
        describe(twin, author=kept)
        describe(old, published=int(1000 * (time.time() - HOUR_S + 2)))
        for child in "u1", "newcomer":
            rig.client.user(child, {"age": 12})
        await rig.until(
            lambda: (
                not rig.holders(sold)
                and not any(old in own or {kept, twin} <= {*own} for own in rails())
                and ages_of("u1") == ages_of("newcomer") == {0}
                and len(rig.items_of("u1")) == TOP_K
                and len(held(rail, "u0")) == 4
            )
        )

        rig.sender.send(rig.topics.users, "u2", None, [(FORGET_HEADER, b"")])
        await rig.until(lambda: rig.lists["u2"] is None and rig.others[rail, "u2"] is None)
        users.remove("u2")
        await rig.until_stored()
        assert (rig.lists["u2"], rig.lists["newcomer"]["as_of"]) == (None, 0)
        assert read_status(rig.settings).surfaces == ["rail"]

    async def work():
        async with working():
            await changes_while_running()

        # While no worker runs, an item and a user change, and so do the rail's rules.
        sold, barred = rig.items_of("u0")[0], held(rail, "u0")[0]
        describe(sold, stock=0)
        rig.client.user("u3", {})
        rule = {"where": f"item.author <> '{catalogue[barred]['author']}'"}
        rig.settings = with_changes(rig.settings, {"surfaces": {"rail": RAIL | rule}})
        async with working():
            await rig.until(
                lambda: (
                    not rig.holders(sold)
                    and not rig.items_of("u3")
                    and all(own and barred not in own for own in rails())
                )
            )

        rig.settings = rig.settings.model_copy(update={"surfaces": {}})
        async with working():
            keys = [(defaults, "rail"), *((rail, user) for user in users)]
            await rig.until(lambda: all(rig.others.get(key, True) is None for key in keys))
            await rig.until(lambda: not read_status(rig.settings).surfaces)
            assert rig.items_of("u0")

    for item in ITEMS:
        describe(item)
    for user in users:
        rig.client.user(user, {"age": 30})
        rig.client.impression(user, ["seen"])
    asyncio.run(work())


def test_every_page_brings_a_list_and_an_idle_users_follows_the_catalogue(make_rig):
    rig = make_rig(list_lifetime="1s", lists={"max_repeats": 1}, explore_share=0)

    async def work():
        async with rig.working():
            for _ in range(2):
                page = rig.items_of("ann") or ITEMS[:TOP_K]
                rig.client.impression("ann", page)
                await rig.until(lambda page=page: {*(rig.items_of("ann") or page)}.isdisjoint(page))
            assert len(rig.records) == 2

            overdue_at = time.monotonic() + 2
            await rig.until(lambda: time.monotonic() > overdue_at)
            assert len(rig.records) == 2  # nothing has changed
            rig.client.item("new", {})
            await rig.until(lambda: "new" in rig.items_of("ann"))

    asyncio.run(work())


def test_items_age_in_a_partition_that_has_had_no_event(make_rig):
    rig = make_rig(lists={"max_age": "1h", "where": "user.age > 0"}, top_k=len(ITEMS))
    rig.client.item(ITEMS[0], {"published": int(1000 * (time.time() - 2 * HOUR_S))})
    rig.client.user("ann", {"age": 30})

    async def work():
        async with rig.working():
            await rig.until(lambda: rig.items_of("ann"))
            answer = await rig.worker.answer(
                partition_of("ann", PARTITIONS), Recommend("ann"), explain=False
            )
            assert {one.item for one in answer.items} == {*rig.items_of("ann")} == {*ITEMS[1:]}

    asyncio.run(work())


def test_a_ranker_that_raises_in_a_round_costs_no_list_and_no_other_arm(make_rig):
    arms = {"b": {"share": 0.3}, "bad": {"share": 0.3}}
    rig = make_rig(arms=arms, surfaces={"rail": {"top_k": 2}})
    split = Assignment(serving=list(arms)).with_shares(dict.fromkeys(arms, 0.3))
    expected = {user: split.arm_of(user).replace("bad", "control") for user in USERS}
    assert {*map(split.arm_of, USERS)} == {"control", *arms}
    rail, defaults = rig.topics.scores_of("rail"), rig.topics.default_scores

    def are_named(arm_of):
        lists = [(user, rig.lists.get(user), rig.others.get((rail, user))) for user in USERS]
        return all(one and one["arm"] == arm_of(user) for user, *own in lists for one in own)

    def default_lists():
        own = {key: one for (topic, key), one in rig.others.items() if topic == defaults and one}
        return {key: one.get("arm") for key, one in own.items() if key.startswith("rail")}

    async def work():
        async with rig.working(also=[rail, defaults]):
            bundle = rig.worker._model.replica.bundle  # as a trainer's version would leave it
            broken = SimpleNamespace(prescorer=None, predict=lambda _: 1 / 0)
            for name, model in ("b", bundle.model), ("bad", broken):
                bundle.arms[name] = bundle.with_ranker(rig.settings.of_arm(name), model)
            bundle.assignment = split
            rig.worker._model.arms.follow()
            for user in USERS:
                rig.client.impression(user, ["seen"])
            await rig.until(lambda: are_named(expected.get))
            await rig.until(
                lambda: "arm bad: its ranker raises" in str(read_status(rig.settings).stalls)
            )
            reports = read_control(rig.settings).partitions.values()
            assert {arm for one in reports for arm in one.arm_faults} == {"bad"}
            await rig.until(lambda: default_lists() == {"rail": "control", "rail/b": "b"})

            written = len(rig.records)
            bundle.assignment = Assignment(split.reserved, split.serving, promoted="b")
            rig.worker._model.arms.follow()
            await rig.until(lambda: are_named(lambda _: "b"))
            moved = [user for user in USERS if expected[user] != "b"]
            assert sorted(user for _, user, _ in rig.records[written:]) == sorted(moved)
            await rig.until(lambda: default_lists() == {"rail": "b"})

    asyncio.run(work())
