"""A replay's state becomes a deployment's, on the real broker."""

import asyncio
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.core.joining.partition import PROGRESS_KEY, Progress, stored_progress
from freshrank.core.joining.split import profile_of
from freshrank.embedded.inbox import as_events
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log
from freshrank.messages import Impression, UserUpdate
from freshrank.replay.run import replay
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.events import BEGINNING, IMPRESSION, PROFILE, tokens_of
from freshrank.schema.examples import SERIAL_BITS
from freshrank.state.store import Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.uniformity import HISTOGRAM
from freshrank.streams.admin import seeding
from freshrank.streams.admin.warm_start import warm_start
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE
from freshrank.streams.topics import control
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.trainer.session import TrainerSession
from freshrank.streams.worker.partition_task import Commit, PartitionTask
from tests.changelog import restored_by_partition
from tests.simulated_log import START_MS, simulated_log, totals

LOG = simulated_log(1500)
ITEMS = {f"i{n}": {"tag": n % 3} for n in range(60)} | {"never-shown": {"tag": 1}}
USERS = {"u0": {"country": "old"}}


@pytest.fixture
def settings(deployment, monkeypatch):
    for name, value in deployment.environment().items():
        monkeypatch.setenv(name, value)
    return load_settings(partitions=3, feedback_delay="500ms")


def replay_into(name, settings, rows=LOG):
    rows.write_csv("log.csv")
    folder = Path(name).absolute()
    replay(settings.model_copy(update={"state": folder}), read_log(Path("log.csv")), ITEMS, USERS)
    return folder


def latest(settings, topic):
    found = {(record.partition, record.key): record.value for record in read(settings, topic)}
    return {key: value for key, value in found.items() if value is not None}


async def commit_events(settings, layout, user, kind, message):
    """As a worker does, up to its commit. The task stays open."""
    number = partition_of(user, layout.partitions)
    task = await PartitionTask.open(settings, layout, number, Path("other"))
    events = as_events(kind, [message])
    if kind == PROFILE:
        task._partition.apply(events, task.inputs.merge.clock)
    else:
        task.inputs.merge.clock = events.rows["at"] = message.ts
        task._partition.apply(events, message.ts)
    await task.commit(task.advance(), SerialExecutor())
    return task


def test_two_workers_started_together_go_on_from_the_replay(deployment, settings):
    replay_into("main", settings)
    client = deployment.client
    client.remove_item("i1")
    client.impression("u0", ["i2"], id="also-in-the-log", ts=START_MS)
    client.flush()
    deployment.start("main")
    deployment.start("second", role="worker")
    deployment.wait_for(lambda: "Worker ready" in deployment.log("second"))

    users = [f"u{n}" for n in range(12)]
    assert {partition_of(user, 3) for user in users} == {0, 1, 2}
    later = LOG["ts"].max() + 3_600_000  # while the clicked items are still left out
    for user in users:
        client.impression(user, ["i3", "i4"], ts=later)
    client.click("u0", "i3", ts=later + 1)
    shown, clicks, dislikes = totals(LOG)
    status = deployment.wait_until_learned(shown + 24, clicks + 1, dislikes)
    assert (status.users, status.skipped["too_late"]) == (80, 1)

    reacted = LOG.filter((pl.col("click") + pl.col("dislike")) > 0)
    assert reacted.filter(pl.col("user").is_in(users))["dislike"].sum() > 5
    for user in users:
        ranking = deployment.wait_for_list(user, as_of=later)
        listed = {scored.item for scored in ranking.items}
        assert len(listed) == 20
        assert not listed & {"i1", *reacted.filter(user=user)["item"]}
    assert {key.decode() for _, key in latest(settings, deployment.topics.items)} == set(ITEMS)
    assert len(latest(settings, deployment.topics.item_stats)) >= 60

    assert deployment.stop("second") == deployment.stop("main") == 0
    assert not Path("main/replay-1").exists()
    with pytest.raises(FreshrankError, match="holds the state of the Kafka topic"):
        replay_into("main", settings)


def test_one_that_is_cut_short_holds_everyone_back_and_is_then_finished(settings, monkeypatch):
    layout, folder = ensure_topics(settings), replay_into("warm", settings)
    copy = Path(shutil.copytree(folder, folder.with_name("copy")))
    other = replay_into("another", settings, LOG[:50])
    with closing(Store(folder / "replay-1" / "users")) as store:
        whole = stored_progress(store)

    profile = {"new": 1} | {f"field{number}": number for number in range(30)}

    async def die(*_):
        raise InterruptedError

    async def scenario():
        early = await commit_events(
            settings, layout, "u0", PROFILE, UserUpdate("u0", profile | {"new": 0})
        )
        early._partition.apply(as_events(PROFILE, [UserUpdate("u0", profile)]), BEGINNING)
        await early.commit(early.advance(), SerialExecutor())
        assert any(b":user:u0:" in key for _, key in latest(settings, layout.topics.changelog))
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(seeding.Seeding, "_lacking_items", die)  # after the users are written
            await warm_start(settings, layout, folder)
        with pytest.raises(KAFKA_TROUBLE):
            await early.commit(Commit([early_record], {}, False, {}), SerialExecutor())
        await early.close()
        with pytest.raises(control.WarmStartPendingError, match="warm on "):
            await PartitionTask.open(settings, layout, 0, Path("other"))
        term = TrainerSession(
            settings, layout, CheckpointStore(settings, Path("other"), layout.deployment)
        )
        with pytest.raises(control.WarmStartPendingError):
            await term.begin()
        await term.close()
        with pytest.raises(FreshrankError, match=r"another replay, in .*has begun and not ended"):
            await warm_start(settings, layout, other)
        await asyncio.gather(*(warm_start(settings, layout, one) for one in (folder, copy)))
        with pytest.raises(FreshrankError, match="has already learned"):
            await warm_start(settings, layout, other)

    early_record = seeding.Outgoing(layout.topics.changelog, b"user:late", b"", 0)
    asyncio.run(scenario())

    stored = restored_by_partition(settings, layout.topics.changelog)
    assert not [key for _, key in latest(settings, layout.topics.changelog) if b":user:" in key]
    users = {key[len(USER_PREFIX) :].decode(): n for n, key in stored if USER_PREFIX in key}
    assert users == {user: partition_of(user, 3) for user in LOG["user"]}
    tokens = profile_of(stored[users["u0"], USER_PREFIX + b"u0"])
    assert np.frombuffer(tokens, np.int64).tolist() == tokens_of("user", profile)
    parts = [msgspec.msgpack.decode(stored[n, PROGRESS_KEY], type=Progress) for n in range(3)]
    assert [p.next_serial for p in parts] == [whole.next_serial, 1 << SERIAL_BITS, 2 << SERIAL_BITS]
    assert {part.clock for part in parts} == {whole.clock}
    assert [part.users for part in parts] == np.bincount(list(users.values())).tolist()
    assert sum(part.uniform_users for part in parts) == whole.uniform_users > 0
    *own, together = (np.frombuffer(p.variances, HISTOGRAM)["weights"] for p in [*parts, whole])
    np.testing.assert_allclose(sum(own), together, atol=1e-9)
    reports = [one for one in read(settings, layout.topics.control) if one.key == b"trainer"]
    assert len(reports) == 1


@pytest.mark.parametrize("when", ["before", "in the last moment"])
def test_a_deployment_that_has_applied_an_event_is_left_as_it_is(settings, monkeypatch, when):
    layout, folder = ensure_topics(settings), replay_into("warm", settings, LOG[:50])
    survey, tasks = seeding.Seeding._survey, []

    async def learn():
        shown = Impression("ann", ["a"], ts=START_MS)
        tasks.append(await commit_events(settings, layout, "ann", IMPRESSION, shown))

    async def survey_then_learn(*arguments):
        found = await survey(*arguments)
        await learn()
        return found

    async def scenario():
        if when == "before":
            await learn()
        else:
            monkeypatch.setattr(seeding.Seeding, "_survey", survey_then_learn)
        with pytest.raises(FreshrankError, match=r"already learned.*left as it is"):
            await warm_start(settings, layout, folder)
        await tasks[0].close()
        await (
            await PartitionTask.open(settings, layout, 0, Path("next"))
        ).close()  # no mark is left

    asyncio.run(scenario())
    keys = {key for _, key in latest(settings, layout.topics.changelog)}
    assert {key for key in keys if key.startswith(USER_PREFIX)} == {b"user:ann"}
    assert control.read_control(settings).seed is None
    assert (folder / "replay-1").exists()


def test_a_replay_that_does_not_fit_is_refused_before_anything_is_written(settings):
    layout, folder = ensure_topics(settings), replay_into("warm", settings, LOG[:50])

    def refused(message, folder=folder):
        with pytest.raises(FreshrankError, match=message):
            asyncio.run(warm_start(settings, layout, folder))

    ahead = LOG[:1].with_columns(ts=now_ms() + 7_230_000)
    refused("ends 120 minutes from now", replay_into("ahead", settings, ahead))
    refused("no replay into .* has finished", Path("nothing"))
    (folder / "replay-1" / "items.json").write_text("{")
    refused(r"cannot read .*items\.json")
    shutil.rmtree(folder / "replay-1" / "users")
    refused("users: it is missing")
    (folder / "replay-1" / "trainer.safetensors").write_text("")
    refused("is damaged")
    assert not latest(settings, layout.topics.control)
