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
from tests.simulated_log import START_MS, simulated_log, totals
from tests.terms import ALL, LOG, WINDOW_S, Terms
from tests.web.calls import call


def with_terms(scenario, **flags):
    """Run a coroutine as a test. It gets a started trainer, and `monkeypatch` if it asks."""

    def test(broker, prefix, tmp_path, monkeypatch):
        async def run():
            async with Terms(broker.address, prefix, tmp_path, **flags) as terms:
                await terms.start()
                await scenario(*[terms, monkeypatch][: len(inspect.signature(scenario).parameters)])

        asyncio.run(run())

    test.__name__ = scenario.__name__
    return test


def told(report):
    return " ".join(notice.text for notice in report.notices)


def assert_exact(report):
    assert (report.tally.learned, report.tally.skipped) == (ALL, {})


async def pause(terms, paused):
    order = msgspec.msgpack.encode(control.Pause(CONTROL.version, paused))
    await terms.write([Outgoing(terms.topics.control, control.PAUSE_KEY, order, 0)])
    return await terms.until(lambda report: report.paused == paused)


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


@partial(with_terms, model="dfn", learned_retrieval=True)
async def test_counts_go_on_exactly_from_a_stale_or_damaged_disk_and_while_paused(terms):
    await terms.learn(60)
    await terms.stop(drain=True)
    backup = shutil.copytree(terms.disk, terms.disk.with_name("backup"))
    for through_s in (90, 120, 150):
        await terms.start()
        before = await terms.learn(through_s)
        await terms.stop(drain=True)
    served = await terms.served()
    shutil.rmtree(terms.disk)
    shutil.copytree(backup, terms.disk)
    report = await terms.start()
    assert (report.tally, report.open_impressions) == (before.tally, before.open_impressions)
    assert report.open_impressions > 50
    assert await terms.served() == served
    assert [bool(name.cursors) for name in report.checkpoints] == [False, True]  # the first is kept

    await terms.learn(200)
    before = await pause(terms, True)
    await terms.feed(250)
    for name in before.checkpoints:
        Path(name.url).write_bytes(b"damaged")
    report = await terms.restart()
    assert "is damaged" in report.notices[-1].text
    assert (report.paused, report.tally) == (True, before.tally)
    assert len(report.checkpoints) == 1
    await pause(terms, False)
    assert_exact(await terms.learn())


@with_terms
async def test_examples_stay_just_while_a_checkpoint_or_a_version_has_them_open(terms):
    for through_s in (100, 130, 160, 190):
        await terms.learn(through_s)
        await terms.restart(drain=True)
    kept = [
        wire.decode_examples(record.value, terms.settings.history, "examples")
        for record in read(terms.settings, terms.topics.examples)
    ]
    earliest_s = (min(one.examples.steps["at"].min() for one in kept) - START_MS) / 1000
    assert 130 - WINDOW_S - 11 < earliest_s < 130 - WINDOW_S + 1  # the third-newest checkpoint

    await terms.learn(220)
    await terms.restart()  # goes back to the checkpoint, and publishes that
    await terms.restart(wipe=True)
    assert_exact(await terms.learn())


@with_terms
async def test_a_held_model_is_lost_and_its_examples_are_learned_again(terms, monkeypatch):
    await terms.learn(100)
    good, served = await terms.restart(drain=True), await terms.served()
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "judge", lambda gate, *_: setattr(gate, "holding", True))
        for through_s in (130, 160, 190, 220):
            await terms.learn(through_s)
            report = await terms.restart(drain=True)
        await pause(terms, True)
    assert (report.held, report.version) == (True, good.version)
    assert good.checkpoints[-1].for_rollback_only() in report.checkpoints

    report = await terms.restart(wipe=True)
    assert (report.held, report.tally) == (False, good.tally)
    assert await terms.served() == served
    await pause(terms, False)
    assert_exact(await terms.learn())


@with_terms
async def test_a_lost_control_or_models_topic_loses_nothing(terms):
    before = await terms.learn(100)
    await terms.stop(drain=True)
    terms.recreate(terms.topics.control)
    report = await terms.start()
    assert "had lost the trainer's report" in told(report)
    assert "optimiser" not in told(report)
    assert report.version > before.version
    assert report.tally == before.tally

    served, (held,) = await terms.served(), terms.held(terms.topics.models, 1)
    trim(terms.settings, {(terms.topics.models, 0): held.stop})
    await terms.until(lambda report: "models was cut" in told(report))
    assert await terms.served() == served

    terms.recreate(terms.topics.models)
    await terms.until(lambda report: "models was re-created" in told(report))
    assert await terms.served() == served
    assert_exact(await terms.learn())

    await terms.stop()
    terms.recreate(terms.topics.models)
    with pytest.raises(
        FreshrankError, match=r"is not on .*models, and no checkpoint can be loaded"
    ):
        await terms.restart(wipe=True)


@with_terms
async def test_a_cut_or_recreated_examples_topic_is_named_and_learning_goes_on(terms):
    before = await terms.learn(100)
    await terms.stop(drain=True)
    await terms.feed(150)
    trim(terms.settings, {(terms.topics.examples, 1): terms.held()[1].stop})
    report = await terms.start()
    assert "examples was cut" in told(report)
    assert "partitions 1;" in told(report)
    assert "optimiser" not in told(report)
    learned = before.tally.learned.impressions  # the partition that is silent holds nothing up
    await terms.until(lambda report: report.tally.learned.impressions > learned)

    terms.recreate(terms.topics.examples)
    report = await terms.until(lambda report: "examples was re-created" in told(report))
    assert not report.open_impressions
    learned = report.tally.learned.impressions
    await terms.feed()
    since = (LOG["ts"] > START_MS + 150_000).sum()
    report = await terms.until(lambda report: report.tally.learned.impressions >= learned + since)
    assert (report.tally.learned.impressions, report.open_impressions) == (learned + since, 0)


@with_terms
async def test_bad_records_on_a_recreated_items_topic_are_dead_letters_too(terms):
    bad = Outgoing(terms.topics.items, b"a", b"not json", 0)
    await terms.write([bad] * 3)
    await terms.until(lambda report: report.dead_letters == 3)
    await terms.stop()
    terms.recreate(terms.topics.items)
    await terms.write([bad])
    assert (await terms.start()).dead_letters == 4
    assert (await terms.restart()).dead_letters == 4


@with_terms
async def test_a_partition_that_holds_the_clock_back_is_named_until_it_moves(terms):
    await terms.feed(50, [1], idle=False)
    await terms.feed(100, [0])
    (stall,) = (await terms.until(lambda report: report.stalls)).stalls
    assert f"partition 1 of {terms.topics.examples}" in stall
    assert not (await terms.learn(100)).stalls
