"""Settings that change under a running deployment, on the real broker. All events are simulated."""

import asyncio

import msgspec
import pytest

from freshrank.core.fingerprint import fingerprint_of
from freshrank.core.training.gate import Gate
from freshrank.errors import FreshrankError
from freshrank.runtime.http_error import HttpError
from freshrank.schema.formats import CONTROL
from freshrank.schema.queries import Rank
from freshrank.streams.admin.commands import kept_versions, roll_back
from freshrank.streams.admin.status import read_status
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics import control
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.versions import Version, encode_version
from tests.rig import ITEMS
from tests.simulated_log import simulated_log, totals
from tests.streams.test_recovery import assert_exact, told, with_sessions
from tests.web.calls import call


def last_told(report):
    return report.notices[-1].text


def item_stats(sessions):
    latest = {one.key: one.value for one in read(sessions.settings, sessions.topics.item_stats)}
    return {key: msgspec.json.decode(value)["item"] for key, value in latest.items() if value}


@with_sessions
async def test_a_new_ranker_is_published_once_it_has_learned_and_the_old_one_can_return(sessions):
    await sessions.learn(100)
    old, served = await sessions.restart(drain=True), await sessions.served()

    report = await sessions.restart(drain=True, model="wide-deep")
    assert "Beginning anew: the ranker, because model was ftrl" in last_told(report)
    assert report.warm_up_left == old.tally.learned.impressions // 2 > 100
    assert (report.tally.learned, report.open_impressions) == (
        old.tally.learned,
        old.open_impressions,
    )
    await sessions.learn(110)
    report = await sessions.restart(drain=True, model="wide-deep")
    assert 0 < report.warm_up_left < old.tally.learned.impressions // 2
    assert (report.version, report.held, report.outdated) == (old.version, False, old.outdated)
    assert await sessions.served() == served

    await sessions.learn(200)
    new = await sessions.until(lambda report: report.version > old.version)
    assert (new.warm_up_left, new.served["model"]) == (0, "wide-deep")
    assert new.outdated.below > old.version
    assert await sessions.served() != served

    target = old.checkpoints[-1].version
    assert target not in {name.version for name in kept_versions(sessions.settings)}
    with pytest.raises(FreshrankError, match="has another ranker"):
        roll_back(sessions.settings, target)
    order = control.Rollback(CONTROL.version, "id", target, now_ms() + 60_000)
    record = Outgoing(
        sessions.topics.control, control.ROLLBACK_KEY, msgspec.msgpack.encode(order), 0
    )
    await sessions.write([record])
    assert "has another ranker" in (await sessions.until(lambda r: r.last_rollback)).rollback_error

    for _ in range(3):  # so that the old checkpoint is kept for this reason alone
        await sessions.learn(sessions.fed_s + 10)
        await sessions.restart(drain=True, model="wide-deep")
    report = await sessions.restart(drain=True)
    assert "Brought back: the ranker" in last_told(report)
    assert report.outdated.below == report.version
    back = await sessions.served()
    assert back["model.wide.values"] == served["model.wide.values"]
    assert_exact(await sessions.learn())


@with_sessions
async def test_a_slip_on_an_empty_disk_is_undone_from_the_models_topic(sessions):
    await sessions.learn(100)
    old, served = await sessions.restart(drain=True), await sessions.served()
    stats = item_stats(sessions)
    report = await sessions.restart(wipe=True, model="wide-deep", history=5, max_items=512)
    assert "Beginning anew: the item statistics" in told(report)
    assert (report.version, report.open_impressions) == (old.version, old.open_impressions)
    assert not item_stats(sessions)

    report = await sessions.restart()
    assert item_stats(sessions) == stats != {}
    assert "Brought back: the ranker" in told(report)
    assert (report.version, report.warm_up_left) == (old.version + 1, 0)
    assert await sessions.served() == served

    await sessions.restart(drain=True, history=5)  # the examples still come with 20
    assert_exact(await sessions.learn())


@with_sessions
async def test_a_held_model_stays_held_through_a_new_rate_but_not_a_new_ranker(
    sessions, monkeypatch
):
    await sessions.learn(100)
    good = await sessions.restart(drain=True)
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "judge", lambda gate, *_: setattr(gate, "holding", True))
        await sessions.learn(130)
        await sessions.stop(drain=True)
    monkeypatch.setattr(Gate, "judge", lambda *_: None)  # the last verdict stands
    report = await sessions.restart(wide={"rows": sessions.settings.wide.rows, "alpha": 0.02})
    assert (report.held, report.version) == (True, good.version)

    report = await sessions.restart(model="wide-deep")
    assert (report.held, report.version) == (False, good.version)
    report = await sessions.restart()
    assert (report.held, report.version) == (False, good.version + 1)


def test_a_worker_without_the_published_class_spoils_no_list_and_imports_nothing(
    make_rig,
    tmp_path,
    monkeypatch,
):
    rig = make_rig()
    (tmp_path / "theirs.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    planted = {user: rig.plant(user, ITEMS[:8], version=7) for user in ("ann", "bob")}

    def publish(number, **changed):
        version = Version(number, None, fingerprint_of(rig.settings) | changed, {})
        rig.sender.send(rig.topics.models, "", *encode_version(version))

    def ask():
        question = Rank("ann", ITEMS[:2], None)
        number = partition_of("ann", rig.settings.partitions)
        return rig.worker.answer(number, question, explain=False)

    async def work():
        publish(7, model="theirs:Mine")
        async with rig.working():
            rig.client.impression("ann", ["seen"])
            await rig.until_stored()
            rig.client.dislike("bob", ITEMS[0])
            await rig.until(lambda: ITEMS[0] not in rig.items_of("bob"))
            assert rig.lists["ann"] == planted["ann"]
            assert rig.lists["bob"] == planted["bob"] | {"items": planted["bob"]["items"][1:]}
            assert "makes no new lists" in read_status(rig.settings).stalls[0]
            with pytest.raises(HttpError, match="lacks the published"):
                await ask()

            publish(8, history=5)
            await rig.until(lambda: {rig.lists[u]["model_version"] for u in planted} == {8})
            assert (await ask()).model_version == 8

            publish(9, model="theirs:Mine")
            await rig.until(lambda: rig.worker._model.replica.stalls)
            assert (await ask()).model_version == 8

    asyncio.run(work())


def test_a_kind_a_rate_and_the_model_change_and_change_back_under_a_running_worker(deployment):
    log, liked = simulated_log(1600), {"feedback": '{"like": {}}'}
    deployment.common |= {"explore_share": 0}
    user, disliked = log[:800].filter(dislike=1).row(0)[:2]

    def rank(who="stranger"):
        def answer():
            version = deployment.status().model_version
            question = {"user": who, "items": [f"i{number}" for number in range(60)]}
            found = call(deployment.url("worker"), "/rank", question)
            return found.status == 200 and found.json["model_version"] >= version and found.json

        return deployment.wait_for(answer)

    def p_clicks():
        """The time of the request is a feature, so they agree only roughly."""
        return pytest.approx({one["item"]: one["p_click"] for one in rank()["items"]}, abs=0.002)

    def restart_trainer(**settings):
        starts = deployment.log("trainer").count("Trainer ready")
        assert deployment.stop("trainer") == 0
        deployment.start("trainer", role="trainer", **settings)
        deployment.wait_for(lambda: deployment.log("trainer").count("Trainer ready") > starts)

    deployment.start("worker", role="worker")
    deployment.start("trainer", role="trainer")
    deployment.send(log[:800])
    deployment.wait_until_learned(*totals(log[:800]))
    before, version = p_clicks().expected, deployment.status().model_version
    assert max(before.values()) - min(before.values()) > 0.2

    restart_trainer(**liked, wide__alpha=0.3)
    assert deployment.status().model_version > version
    assert before == p_clicks()
    assert set(rank()["items"][0]["predicted"]) == {"like"}

    restart_trainer(**liked, model="wide-deep", history=10)
    assert before == p_clicks()  # while the new ranker warms up
    deployment.send(log[800:])
    status = deployment.wait_until_learned(*totals(log))
    assert status.model == "wide-deep"
    assert "Beginning anew: the ranker" in deployment.command("status").stdout
    assert before != p_clicks()
    assert {"item": disliked, "reason": "disliked"} in rank(user)["dropped"]
    assert "Serving the published wide-deep model" in deployment.log("worker")

    restart_trainer()
    assert deployment.status().learned == status.learned
    assert "Brought back: the ranker of 800 impressions" in deployment.log("trainer")
    assert before == p_clicks()
