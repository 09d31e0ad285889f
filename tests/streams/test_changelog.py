"""The changelog on the real broker and real RocksDB: its size, its compaction, and its repair."""

import asyncio
import shutil
from contextlib import asynccontextmanager, closing
from itertools import islice
from pathlib import Path

import msgspec
import pytest
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Duration
from freshrank.errors import FreshrankError
from freshrank.runtime.executor import SerialExecutor
from freshrank.state.deltas import held_deltas
from freshrank.state.store import Store
from freshrank.streams.kafka.admin import offset_ranges, trim
from freshrank.streams.kafka.fetching import Slice, fetch
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics import control
from freshrank.streams.topics.intake import consumer_at
from freshrank.streams.topics.layout import FORGET_HEADER, ensure_topics
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker import changelog
from freshrank.streams.worker.offsets import OFFSETS_KEY, CommittedOffsets
from freshrank.streams.worker.partition_task import PartitionTask
from tests.changelog import Traffic, at_once, values_in
from tests.deployment import Deployment
from tests.driver import small_settings
from tests.foreign import recreate
from tests.topics import EAGER_CLEANER, batches_on_disk, configure
from tests.waiting import eventually


class Owner:
    """Takes the only partition of a deployment, with one folder or another."""

    def __init__(self, deployment):
        self.client, self.topics = deployment.client, deployment.topics
        self.status = deployment.status
        where = {"kafka": deployment.settings.kafka, "prefix": deployment.settings.prefix}
        self.settings = small_settings(**where, partitions=1, settle="0s", compression="none")
        self.layout = ensure_topics(self.settings)
        self.wall_s = 0

    @asynccontextmanager
    async def task(self, folder):
        task = await PartitionTask.open(self.settings, self.layout, 0, Path(folder))
        try:
            yield task
        finally:
            await task.close()

    async def catch_up(self, task, at_least_once=False):
        self.client.flush()
        async with consumer_at(self.settings, self.every_input()) as consumer:
            while at_least_once or task.inputs.merge.quiet_ms() is None or self.status().lag:
                at_least_once = False
                for tp, found in (await fetch(consumer, task.inputs.wanted(), 0.1)).items():
                    task.inputs.read(tp.topic, found, asyncio.get_running_loop().time())
                await task.commit(task.advance(), SerialExecutor())

    def every_input(self):
        return {TopicPartition(topic, 0): 0 for topic in self.topics.keyed_inputs}

    def run(self, folder, *disliking):
        """Each of these users dislikes an item. Returns how many items a, b and c have blocked."""

        async def work():
            async with self.task(folder) as task:
                for user in disliking:
                    self.client.dislike(user, "item")
                await self.catch_up(task)
                return task.serving_features(["a", "b", "c"]).excluded.sizes.tolist()

        return asyncio.run(work())

    async def live(self, task, seconds):
        """Commit each second of traffic by itself. Returns the input's bytes.

        The events are handed over as a fetch would hand them, so that no pace decides the commits.
        """
        size, executor = 0, SerialExecutor()
        for shown, clicks in seconds:
            sent = {self.topics.impressions: shown, self.topics.clicks: clicks}
            self.wall_s += 1
            for (topic, _), start in task.inputs.wanted().items():
                values = list(map(msgspec.json.encode, sent.get(topic, [])))
                records = [
                    ConsumerRecord(topic, 0, at, now_ms(), 0, None, value, None, 0, 0, ())
                    for at, value in enumerate(values, start)
                ]
                size += sum(map(len, values))
                fetched = Slice(start, start + len(values), records, at_end=True)
                task.inputs.read(topic, fetched, self.wall_s)
            await task.commit(task.advance(), executor)
        return size

    def live_keys(self):
        """Those that compaction leaves."""
        latest = {one.key: one.value for one in read(self.settings, self.topics.changelog)}
        return {key for key, value in latest.items() if value is not None}

    def end(self):
        place = self.topics.changelog, 0
        return offset_ranges(self.settings, [place])[place].stop

    def cut(self, offset):
        configure(self.settings, self.topics.changelog, {"cleanup.policy": "compact,delete"})
        trim(self.settings, {(self.topics.changelog, 0): offset})

    def notices(self):
        return [notice.text for notice in self.status().notices]


@pytest.fixture
def owner(broker, prefix, tmp_path):
    with closing(Deployment(broker.address, prefix, tmp_path, partitions=1)) as deployment:
        yield Owner(deployment)


def values_of(folder):
    with closing(Store(Path(folder) / "partition-0")) as store:
        return values_in(store)


def test_live_traffic_grows_the_changelog_by_under_20_times_its_bytes(owner, broker):
    """The worst case: uncompressed, with Kafka's framing, and one user who bears all of that.

    The cleaner then runs, and an empty disk and an old one both come to the same state.
    """
    owner.settings = owner.settings.model_copy(update={"settle": Duration(2000)})
    topic, nothing = owner.topics.changelog, [([], [])]
    seconds = Traffic(per_hour=360).seconds(now_ms() - 7_200_000)

    def on_disk():
        return sum(one.stat().st_size for one in broker.data.glob(f"topics/{topic}-0/*.log"))

    async def work():
        async with owner.task("disk") as task:
            await owner.live(task, [*nothing, at_once(islice(seconds, 3600)), *3 * nothing])
            start, before = owner.end(), on_disk()
            input_bytes = await owner.live(task, islice(seconds, 300))
            shutil.copytree("disk", "stopped")
            while dict(held_deltas(task._store)).get(b"user:user-0"):  # until it goes whole again
                input_bytes += await owner.live(task, islice(seconds, 1))
            grown = on_disk() - before
            assert grown <= 20 * input_bytes
            written = [one for one in read(owner.settings, topic) if one.offset >= start]
            assert sum(one.key == b"user:user-0" for one in written) == 1

            def is_compacted():
                return sum(one.records for one in batches_on_disk(broker, topic)) < len(written)

            configure(owner.settings, topic, EAGER_CLEANER | {"delete.retention.ms": 600_000})
            await asyncio.sleep(0.2)  # the next record then closes the segment
            await owner.live(task, islice(seconds, 60))
            await asyncio.to_thread(eventually, is_compacted)
        for folder in "empty", "stopped":
            restored = await changelog.restore(
                owner.settings, topic, 0, Path(folder, "partition-0")
            )
            restored.store.close()
            assert values_of(folder) == values_of("disk")

    asyncio.run(work())


def test_no_delta_of_the_offsets_keeps_the_id_of_an_erased_user(owner):
    async def work():
        async with owner.task("state") as task:
            for user in "ann", "ZQXWVKJY":  # no list is made, so the offsets name them
                owner.client.dislike(user, "item")
                await owner.catch_up(task)
            with closing(Sender(owner.settings)) as sender:
                sender.send(owner.topics.users, user, None, headers=[(FORGET_HEADER, b"")])
            while task.serving_features([user]).excluded.sizes:
                await owner.catch_up(task, at_least_once=True)

    asyncio.run(work())
    latest = {one.key: one.value for one in read(owner.settings, owner.topics.changelog)}
    assert latest[b"user:ann"] and latest[b"user:ZQXWVKJY"] is None
    assert not [key for key, value in latest.items() if value and b"ZQXWVKJY" in key + value]


def test_a_worker_that_has_its_store_writes_a_cut_changelog_again(owner):
    owner.run("disk", "a", "b", "c")
    owner.cut(owner.end())
    assert owner.run("disk") == owner.run("empty") == [1, 1, 1]
    (notice,) = owner.notices()
    assert f"deleted from {owner.topics.changelog} partition 0. All 3 users were rec" in notice
    assert "out of date" not in notice


def test_users_who_went_with_the_start_of_the_changelog_are_counted_aloud(owner, caplog):
    owner.run("disk", "a", "b")
    first_end = owner.end()
    owner.run("disk", "c")
    owner.cut(first_end)
    assert owner.run("empty") == owner.run("another") == [0, 0, 1]
    (notice,) = owner.notices()
    assert "2 of its 3 users are lost" in notice
    assert notice in caplog.text
    assert owner.status().users == 1

    owner.cut(owner.end())  # the offsets go too, and still no event is read twice
    assert owner.run("last", "b") == [0, 1, 0]
    assert "1 of its 1 users are lost" in owner.notices()[-1]


def test_the_counts_of_joined_feedback_outlive_the_whole_changelog(owner):
    start = now_ms() - 10 * 3_600_000
    owner.client.impression("a", ["shown"], ts=start)
    for item in "shown", "unshown":
        owner.client.click("a", item, ts=start + 1)
    for hours in 2, 3:  # past the horizon
        owner.client.impression("b", ["shown"], ts=start + hours * 3_600_000)
    for folder in "disk", "empty":
        owner.run(folder, "c")
        report = control.read_control(owner.settings).partitions[control.partition_key(0)]
        assert (report.joined, report.unjoined) == (1, {"item_not_shown": 1})
        owner.cut(owner.end())


def with_deltas(owner, folder):
    """Give `a` a record that has deltas. Returns an offset between it and them."""
    owner.client.impression("a", [f"item-{number}" for number in range(50)])
    owner.run(folder, "b")
    between = owner.end()
    owner.run(folder, "a")
    assert b"+6:user:a:0001" in owner.live_keys()
    return between


@pytest.mark.parametrize(("folder", "blocked"), [("disk", [1, 1, 0]), ("empty", [0, 0, 0])])
def test_a_cut_between_a_user_and_their_deltas_leaves_no_delta_behind(owner, folder, blocked):
    owner.cut(with_deltas(owner, "disk"))
    assert owner.run(folder) == owner.run("another") == blocked
    assert not [key for key in owner.live_keys() if b":user:" in key]
    (notice,) = owner.notices()
    assert ("2 of its 2 users are lost" in notice) == (folder == "empty")


def test_a_delta_that_does_not_fit_is_named_and_its_user_is_written_again(owner):
    with_deltas(owner, "disk")
    with closing(Sender(owner.settings)) as sender:
        sender.send(owner.topics.changelog, "+6:user:a:00f0", b"of a record that is lost")
    assert owner.run("disk") == owner.run("empty") == [1, 1, 0]
    (notice,) = owner.notices()
    assert "has lost records that later ones build on" in notice
    assert not [key for key in owner.live_keys() if b":user:" in key]


def test_a_record_that_something_else_wrote_is_refused_with_its_partition(owner):
    with closing(Sender(owner.settings)) as sender:
        sender.send(owner.topics.changelog, "user:ann", b'{"name": "Ann"}')
    with pytest.raises(FreshrankError, match="partition 0 holds a record that freshrank did not"):
        owner.run("disk")


def write_unseen_commit(folder, topic, offset):
    """Make a store look as it would if the changelog had lost its last commit."""
    with closing(Store(Path(folder) / "partition-0")) as store:
        committed = CommittedOffsets.of(store, topic)
        committed.applied = {kind: at + 1 for kind, at in committed.applied.items()}
        store.uncommitted[OFFSETS_KEY] = msgspec.msgpack.encode(committed)
        store.uncommitted[b"user:a"] = None
        store.commit(changelog.position(offset, now_ms()))


def test_a_store_that_is_ahead_of_its_changelog_is_rebuilt(owner):
    owner.run("disk", "a")
    ahead = owner.end() + 2
    write_unseen_commit("disk", owner.topics.changelog, ahead)
    shutil.copytree("disk", "stopped")
    assert owner.run("disk", "b") == [1, 1, 0]
    assert owner.end() > ahead  # so that offsets alone no longer give the other copy away
    assert owner.run("stopped", "c") == [1, 1, 1]
    (notice,) = owner.notices()
    assert "has lost its last commits" in notice


def test_an_empty_disk_learns_of_lost_commits_from_the_last_report(owner):
    owner.run("disk", "a")
    key = control.partition_key(0)
    report = control.read_control(owner.settings).partitions[key]
    report.commits += 1
    with closing(Sender(owner.settings)) as sender:
        sender.send(owner.topics.control, key.decode(), msgspec.msgpack.encode(report))
    assert owner.run("empty") == owner.run("another") == [1, 0, 0]
    (notice,) = owner.notices()
    assert "has lost its last commits" in notice


def test_an_owner_who_sees_its_changelog_shrink_writes_it_again(owner):
    """One broker cannot be made to truncate, so the owner is told that it had written further."""
    with_deltas(owner, "disk")
    with closing(Sender(owner.settings)) as sender:
        first_end = owner.end()

        async def work():
            async with owner.task("disk") as task:
                sender.send(owner.topics.changelog, "user:erased", task._store.get(b"user:b"))
                sender.flush()
                task._changelog.end += 5
                owner.client.dislike("c", "item")
                await owner.catch_up(task)
                await task.commit(task.advance(), SerialExecutor())

        asyncio.run(work())
    assert {key for key in owner.live_keys() if b"user:" in key} == {
        b"user:a",
        b"user:b",
        b"user:c",
    }
    (notice,) = owner.notices()
    assert "is written again from this worker's store" in notice
    owner.cut(first_end)
    assert owner.run("empty") == [1, 1, 1]


def test_a_recreated_changelog_ends_in_one_message_whose_remedy_works(owner):
    owner.run("disk", "a")
    recreate(owner.settings, owner.topics.changelog, 1)
    with pytest.raises(FreshrankError, match=r"was re-created\. .* empty --state"):
        owner.run("disk")
    configure(owner.settings, owner.topics.changelog, {"cleanup.policy": "compact"})
    owner.layout = ensure_topics(owner.settings)
    assert owner.run("empty") == [1, 0, 0]
