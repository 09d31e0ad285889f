"""After `forget`, a search of the files' bytes no longer finds the user."""

import asyncio
import json
import os
from contextlib import closing, suppress

import pytest

from freshrank.localkafka.broker import Broker, free_port
from freshrank.messages import DAY_MS
from freshrank.schema.formats import USERS
from freshrank.state.store import Store
from freshrank.streams.admin.commands import forget
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.layout import FORGET_HEADER, ensure_topics
from freshrank.streams.worker import erasure
from freshrank.streams.worker.offsets import CommittedOffsets
from tests.deployment import Deployment
from tests.topics import configure, delete

USER, SECRET = "zQ7xK2pW9vJ4mB8", "hT5nR1cY6gL3dF0"  # nothing for LZ4 to shorten

# Days become seconds, in Kafka and in the worker.
HASTY_BROKER = {
    "log.cleaner.backoff.ms": "200",
    "log.retention.check.interval.ms": "200",
    "log.initial.task.delay.ms": "200",
    "log.segment.delete.delay.ms": "0",
}
HASTY_TOPIC = {"segment.ms": 300, "max.compaction.lag.ms": 1000, "delete.retention.ms": 1000}
HASTY_WORKER = (
    "import freshrank.streams.worker.erasure as erasure, runpy; erasure._NUDGE_MS = 500;"
    "runpy.run_module('freshrank', run_name='__main__')"
)


def holders(folder, *texts):
    found = set()
    for path in folder.rglob("*"):
        # Kafka's indexes are large, sparse and hold only numbers.
        with suppress(FileNotFoundError, IsADirectoryError):
            if "index" not in path.suffix and any(t.encode() in path.read_bytes() for t in texts):
                found.add(path)
    return found


def fill(store, key):
    """Versions of the key end up in old files, in new ones, and in the write-ahead log."""
    for version in range(3):
        store.uncommitted.update({b"user:%d" % n: os.urandom(500) for n in range(2000)})
        store.uncommitted[key] = SECRET.encode() + os.urandom(100)
        store.commit()
        store.flush()
        if not version:
            store.rewrite_files({})
    store.uncommitted[key] = None
    store.commit()


@pytest.mark.parametrize("start", ["user:!", "user:5", "user:~"], ids=["first", "among", "last"])
def test_rewritten_files_hold_no_byte_of_an_erased_key_and_all_the_others(tmp_path, start):
    with closing(Store(tmp_path)) as store:
        fill(store, (start + USER).encode())
        assert {".sst", ".log"} <= {path.suffix for path in holders(tmp_path, USER)}
        store.rewrite_files({b"done": b"1"})
        assert not holders(tmp_path, USER, SECRET, USER.encode().hex().upper())
    with closing(Store(tmp_path)) as store:
        assert (len(list(store.committed_items(b"user:"))), store.get(b"done")) == (2000, b"1")


def test_a_rewrite_that_is_cut_short_is_made_by_the_next_owner(tmp_path):
    async def own(*, to_the_end):
        with closing(Store(tmp_path)) as store:
            scrubber = erasure.Scrubber(store)
            if not to_the_end:
                fill(store, USER.encode())
            scrubber.keep_up(1)
            while to_the_end and not store.get(erasure.SCRUBBED_KEY):
                await asyncio.sleep(0.01)
            await scrubber.stop()

    asyncio.run(own(to_the_end=False))
    assert holders(tmp_path, USER)
    asyncio.run(asyncio.wait_for(own(to_the_end=True), 120))
    assert not holders(tmp_path, USER, SECRET)


def test_nudges_follow_an_erasure_for_eleven_days_and_further_erasures_do_not_put_them_off():
    committed, hour_ms, nudged = CommittedOffsets(USERS.version), DAY_MS // 24, []
    for hour in range(24 * 30):
        if 100 <= hour <= 124:
            erasure.note_erasure(committed, hour * hour_ms)
        nudged += [hour] * erasure.take_nudge(committed, hour * hour_ms)
    assert nudged == list(range(106, 124 + 11 * 24 + 1, 6))


def test_an_idle_deployment_loses_every_byte_of_a_forgotten_user(kafka_tools, tmp_path):
    with (
        Broker(tmp_path / "kafka", free_port(), properties=HASTY_BROKER) as broker,
        closing(Deployment(broker.address, "", tmp_path, partitions=2)) as deployment,
    ):
        client, topics, copies = deployment.client, deployment.topics, deployment.topics.rekeyed()
        settings = deployment.settings
        # Another partitioner has put the attributes where the usual tombstone would miss them.
        stray = {"user": USER, "attributes": {"mail": SECRET}}
        shown = {"user": USER, "item": "z"}
        with closing(Sender(deployment.settings)) as sender:
            elsewhere = 1 - partition_of(USER, 2)
            sender.send(topics.users, USER, json.dumps(stray).encode(), partition=elsewhere)
            for topic in topics.impressions, topics.dislikes:
                sender.send(topic, USER, json.dumps(shown).encode(), partition=elsewhere)
        deployment.start(program=("-c", HASTY_WORKER))
        for user in USER, "ann":
            client.impression(user, ["a", "b", *map(str, range(18))])
            client.dislike(user, "a")
        deployment.wait_for(lambda: deployment.status().rekeyed)
        deployment.wait_until_learned(41, 0, 3)
        deployment.wait_for_list(USER)

        def topics_holding():
            paths = holders(broker.data, USER, SECRET)
            return {path.parent.name.rpartition("-")[0] for path in paths}

        theirs = {topics.impressions, topics.dislikes}
        compacted = {topics.changelog, topics.scores, topics.users, copies.users}
        expiring = {copies.impressions, copies.dislikes}
        assert topics_holding() == theirs | compacted | expiring
        assert holders(tmp_path / "main", USER)
        client.dislike(USER, "b")  # a change that is small beside the record
        deployment.wait_until_learned(41, 0, 4)
        assert any(f":user:{USER}:".encode() in one.key for one in read(settings, topics.changelog))

        assert forget(deployment.settings, USER)
        deployment.wait_for(lambda: not holders(tmp_path / "main", USER, SECRET))
        for topic in compacted:
            configure(deployment.settings, topic, HASTY_TOPIC)
        for topic in expiring:
            configure(deployment.settings, topic, {"retention.ms": 1000})
        deployment.wait_for(lambda: topics_holding() == theirs)

        status = deployment.status()
        assert (status.users, status.dead_letters, any(status.skipped.values())) == (1, 0, False)
        assert [ranking.user for ranking in client.scores(follow=False)][-1:] == ["ann"]
        assert USER not in deployment.log()


@pytest.mark.parametrize("role", ["clicks", "users"])
def test_a_user_is_erased_while_a_topic_of_copies_is_missing(make_rig, role):
    rig = make_rig()
    rig.layout = ensure_topics(rig.settings, has_copies=True)
    rig.client.click(USER, "i0")

    async def work():
        async with rig.working():
            await rig.until(lambda: rig.items_of(USER))
            await asyncio.to_thread(delete, rig.settings, getattr(rig.topics.rekeyed(), role))
            rig.sender.send(rig.topics.users, USER, None, headers=[(FORGET_HEADER, b"")])
            await rig.until(lambda: rig.lists[USER] is None)
            await rig.worker._owned.commit_all()  # the disk takes a commit after Kafka does
            return [task.stored_users("", 10) for task in rig.worker._tasks.values()]

    assert not any(asyncio.run(work()))
