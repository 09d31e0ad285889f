"""A trainer that has lost its disk, or one of its topics. All events are simulated."""

import asyncio
import inspect
import shutil
from functools import partial
from pathlib import Path

import msgspec
import pytest

from freshrank.core.training.gate import Gate
from freshrank.errors import FreshrankError
from freshrank.schema.formats import CONTROL
from freshrank.streams.admin.commands import set_paused
from freshrank.streams.kafka.admin import trim
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics import control, wire
from freshrank.streams.topics.versions import VersionReader, encode_version
from freshrank.streams.trainer import publisher, versioning
from tests.simulated_log import START_MS, simulated_log, totals
from tests.trainer_sessions import ALL, LOG, WINDOW_S, TrainerSessions
from tests.web.calls import call


def with_sessions(scenario, **flags):
    """Run a coroutine as a test. It gets a started trainer, and `monkeypatch` if it asks."""

    def test(broker, prefix, tmp_path, monkeypatch):
        async def run():
            async with TrainerSessions(broker.address, prefix, tmp_path, **flags) as sessions:
                await sessions.start()
                await scenario(
                    *[sessions, monkeypatch][: len(inspect.signature(scenario).parameters)]
                )

        asyncio.run(run())

    test.__name__ = scenario.__name__
    return test


def told(report):
    return " ".join(notice.text for notice in report.notices)


def assert_exact(report):
    assert (report.tally.learned, report.tally.skipped) == (ALL, {})


async def pause(sessions, paused):
    order = msgspec.msgpack.encode(control.Pause(CONTROL.version, paused))
    await sessions.write([Outgoing(sessions.topics.control, control.PAUSE_KEY, order, 0)])
    return await sessions.until(lambda report: report.paused == paused)


def test_run_comes_back_from_kafka_with_its_whole_folder_gone(deployment):
    log = simulated_log(1500)
    deployment.common |= {"model": "dfn", "window": "2m", "explore_share": 0}
    user, disliked = log[:1000].filter(dislike=1).row(0)[:2]

    def rank(who):
        def answer():
            version = deployment.status().model_version
            question = {"user": who, "items": [f"i{number}" for number in range(60)]}
            found = call(deployment.url(), "/rank", question)
            return found.status == 200 and found.json["model_version"] >= version and found.json

        return deployment.wait_for(answer)

    def has_taken_all():
        status = deployment.status()
        return status.learned.impressions + status.open_impressions == 1000

    deployment.start()
    deployment.send(log[:1000])
    deployment.wait_for(has_taken_all)
    set_paused(deployment.settings, True)  # as the quiet goes on, windows would close
    before, then = deployment.status(), rank("stranger")
    assert min(before.open_impressions, before.learned.impressions) > 100
    deployment.kill()

    shutil.rmtree(deployment.folder / "main")
    deployment.start()
    deployment.wait_for(lambda: deployment.log().count("Trainer ready") == 2)
    now, status = rank("stranger"), deployment.status()
    assert now["model_version"] > then["model_version"]
    p_now, p_then = ({one["item"]: one["p_click"] for one in at["items"]} for at in (now, then))
    assert p_now == pytest.approx(p_then, abs=0.002)  # the time of the request is a feature
    assert max(p_now.values()) - min(p_now.values()) > 0.2
    assert {"item": disliked, "reason": "disliked"} in rank(user)["dropped"]
    assert (status.learned, status.open_impressions) == (before.learned, before.open_impressions)
    (notice,) = status.notices
    assert "optimiser's state" in notice.text
    assert "rollbacks are gone" in notice.text
    assert notice.text in deployment.log()

    set_paused(deployment.settings, False)
    deployment.send(log[1000:])
    for other in log["user"].unique():  # each partition's clock passes the last window
        deployment.client.dislike(other, "unseen", ts=log["ts"].max() + 600_000)
    deployment.wait_until_learned(*totals(log))


@partial(with_sessions, model="dfn", learned_retrieval=True)
async def test_counts_go_on_exactly_from_a_stale_or_damaged_disk_and_while_paused(sessions):
    await sessions.learn(60)
    await sessions.stop(drain=True)
    backup = shutil.copytree(sessions.disk, sessions.disk.with_name("backup"))
    for through_s in (90, 120, 150):
        await sessions.start()
        before = await sessions.learn(through_s)
        await sessions.stop(drain=True)
    served = await sessions.served()
    shutil.rmtree(sessions.disk)
    shutil.copytree(backup, sessions.disk)
    report = await sessions.start()
    assert (report.tally, report.open_impressions) == (before.tally, before.open_impressions)
    assert report.open_impressions > 50
    assert report.measured == before.measured and report.measured.feed.rates
    assert await sessions.served() == served
    assert [bool(name.cursors) for name in report.checkpoints] == [False, True]  # the first is kept

    await sessions.learn(200)
    before = await pause(sessions, True)
    await sessions.feed(250)
    for name in before.checkpoints:
        Path(name.url).write_bytes(b"damaged")
    report = await sessions.restart()
    assert "is damaged" in report.notices[-1].text
    assert (report.paused, report.tally) == (True, before.tally)
    assert len(report.checkpoints) == 1
    await pause(sessions, False)
    assert_exact(await sessions.learn())


@partial(with_sessions, model="wide-deep", learned_retrieval=True)
async def test_what_only_interim_versions_held_is_learned_again(sessions, monkeypatch):
    monkeypatch.setattr(versioning, "YOUNG", 0)
    monkeypatch.setattr(Gate, "judge", lambda gate, *_: setattr(gate, "can_trail", True))
    await sessions.learn(150)
    complete, served = await sessions.restart(drain=True), await sessions.served()
    last = await sessions.learn(180)
    *_, version = VersionReader().read(await sessions.on_models())
    assert version.interim
    assert await sessions.served() != served

    report = await sessions.restart(wipe=True)
    (first,) = report.checkpoints
    assert first.version > last.version
    assert first.impressions == complete.tally.learned.impressions < last.tally.learned.impressions
    assert_exact(await sessions.learn())


@with_sessions
async def test_examples_stay_just_while_a_checkpoint_or_a_version_has_them_open(sessions):
    for through_s in (100, 130, 160, 190):
        await sessions.learn(through_s)
        await sessions.restart(drain=True)
    kept = [
        wire.decode_examples(record.value, sessions.settings.history, "examples")
        for record in read(sessions.settings, sessions.topics.examples)
    ]
    earliest_s = (min(one.examples.steps["at"].min() for one in kept) - START_MS) / 1000
    assert 130 - WINDOW_S - 11 < earliest_s < 130 - WINDOW_S + 1  # the third-newest checkpoint

    await sessions.learn(220)
    await sessions.restart()  # goes back to the checkpoint, and publishes that
    await sessions.restart(wipe=True)
    assert_exact(await sessions.learn())


@with_sessions
async def test_a_held_model_is_lost_and_its_examples_are_learned_again(sessions, monkeypatch):
    await sessions.learn(100)
    good, served = await sessions.restart(drain=True), await sessions.served()
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "judge", lambda gate, *_: setattr(gate, "holding", True))
        for through_s in (130, 160, 190, 220):
            await sessions.learn(through_s)
            report = await sessions.restart(drain=True)
        await pause(sessions, True)
    assert (report.held, report.version) == (True, good.version)
    assert good.checkpoints[-1].for_rollback_only() in report.checkpoints

    report = await sessions.restart(wipe=True)
    assert (report.held, report.tally) == (False, good.tally)
    assert await sessions.served() == served
    await pause(sessions, False)
    assert_exact(await sessions.learn())


@with_sessions
async def test_a_version_that_does_not_state_its_position_has_it_worked_out(sessions, monkeypatch):
    """As format 1 wrote them."""
    await sessions.learn(100)
    await sessions.restart(drain=True)
    with monkeypatch.context() as patch:
        patch.setattr(publisher, "encode_version", lambda v: encode_version(v._replace(report=b"")))
        await sessions.feed(205, [0])  # the other's examples come late, and so out of time order
        await sessions.until(lambda report: report.tally.learned.impressions > 600)
        await sessions.feed(150, [1])
        shown = sessions.shown()
        before = await sessions.until(
            lambda report: report.tally.learned.impressions + report.open_impressions == shown
        )
    await sessions.feed(250)
    await sessions.stop()
    before.published, before.topic_ids = None, {}
    old = msgspec.msgpack.encode(before)
    await sessions.write([Outgoing(sessions.topics.control, control.TRAINER_KEY, old, 0)])
    report = await sessions.restart(wipe=True)
    assert "does not say which examples" in told(report)
    assert_exact(await sessions.learn())


@with_sessions
async def test_a_lost_control_or_models_topic_loses_nothing(sessions):
    before = await sessions.learn(100)
    await sessions.stop(drain=True)
    sessions.recreate(sessions.topics.control)
    report = await sessions.start()
    assert "had lost the trainer's report" in told(report)
    assert "optimiser" not in told(report)
    assert report.version > before.version
    assert report.tally == before.tally

    served, (held,) = await sessions.served(), sessions.held(sessions.topics.models, 1)
    trim(sessions.settings, {(sessions.topics.models, 0): held.stop})
    await sessions.until(lambda report: "models was cut" in told(report))
    assert await sessions.served() == served

    sessions.recreate(sessions.topics.models)
    await sessions.until(lambda report: "models was re-created" in told(report))
    assert await sessions.served() == served
    assert_exact(await sessions.learn())

    await sessions.stop()
    sessions.recreate(sessions.topics.models)
    with pytest.raises(
        FreshrankError, match=r"is not on .*models, and no checkpoint can be loaded"
    ):
        await sessions.restart(wipe=True)


@with_sessions
async def test_a_cut_or_recreated_examples_topic_is_named_and_learning_goes_on(sessions):
    before = await sessions.learn(100)
    await sessions.stop(drain=True)
    await sessions.feed(150)
    trim(sessions.settings, {(sessions.topics.examples, 1): sessions.held()[1].stop})
    report = await sessions.start()
    assert "examples was cut" in told(report)
    assert "partitions 1;" in told(report)
    assert "optimiser" not in told(report)
    learned = before.tally.learned.impressions  # the partition that is silent holds nothing up
    await sessions.until(lambda report: report.tally.learned.impressions > learned)

    sessions.recreate(sessions.topics.examples)
    report = await sessions.until(lambda report: "examples was re-created" in told(report))
    assert not report.open_impressions
    learned = report.tally.learned.impressions
    await sessions.feed()
    since = (LOG["ts"] > START_MS + 150_000).sum()
    report = await sessions.until(
        lambda report: report.tally.learned.impressions >= learned + since
    )
    assert (report.tally.learned.impressions, report.open_impressions) == (learned + since, 0)


@with_sessions
async def test_bad_records_on_a_recreated_items_topic_are_dead_letters_too(sessions):
    bad = Outgoing(sessions.topics.items, b"a", b"not json", 0)
    await sessions.write([bad] * 3)
    await sessions.until(lambda report: report.dead_letters == 3)
    await sessions.stop()
    sessions.recreate(sessions.topics.items)
    await sessions.write([bad])
    assert (await sessions.start()).dead_letters == 4
    assert (await sessions.restart()).dead_letters == 4


@with_sessions
async def test_a_partition_that_holds_the_clock_back_is_named_until_it_moves(sessions):
    await sessions.feed(50, [1], idle=False)
    await sessions.feed(100, [0])
    (stall,) = (await sessions.until(lambda report: report.stalls)).stalls
    assert f"partition 1 of {sessions.topics.examples}" in stall
    assert not (await sessions.learn(100)).stalls
