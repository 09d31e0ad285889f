"""A worker's rounds: who is in them, and how their lists are sent beside the next fetch."""

import asyncio
import json
from unittest.mock import AsyncMock, Mock

import pytest

from freshrank.config import load_settings
from freshrank.core.serving.queue import ScoringQueue
from freshrank.schema.events import DISLIKE
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.scores import ScoresWriter
from freshrank.streams.worker import owned_partitions, score_publisher
from freshrank.streams.worker.partition_task import PartitionTask
from tests.foreign import record
from tests.rig import PARTITIONS, TOP_K


def test_lists_that_land_late_or_never_lose_no_dislike_and_precede_every_commit(
    make_rig, monkeypatch
):
    rig, send, advance = make_rig(), ScoresWriter.send, PartitionTask.advance
    sent, landed, overtaken, now = [], [], [], now_ms()

    async def send_slowly(writer, records):
        if writer.topic != rig.topics.scores:
            return await send(writer, records)
        sent.append(records)
        try:
            if len(sent) == 2:  # while the list that it outdates is on its way
                rig.client.dislike("u0", "i1", ts=now + 1)
                rig.flush()
            await asyncio.sleep(0.3)
            if len(sent) == 1:
                raise TimeoutError
            return await send(writer, records)
        finally:
            landed.append(records)

    def watch_advance(task):
        overtaken.append(len(sent) - len(landed))
        return advance(task)

    monkeypatch.setattr(ScoresWriter, "send", send_slowly)
    monkeypatch.setattr(PartitionTask, "advance", watch_advance)
    monkeypatch.setattr(owned_partitions, "RETRY_S", 0)
    rig.client.dislike("u0", "i0", ts=now)

    async def work():
        async with rig.working():
            await rig.until(lambda: rig.lists.get("u0", {}).get("as_of") == now + 1)

    asyncio.run(work())
    assert len(sent) >= 3 and rig.items_of("u0") and not {"i0", "i1"} & set(rig.items_of("u0"))
    assert set(overtaken) == {0}


def test_a_dislike_that_is_found_while_its_users_list_is_on_its_way_gets_another(
    make_rig, monkeypatch
):
    rig, send = make_rig(), ScoresWriter.send

    async def find_a_dislike_and_send(writer, records):
        if writer.topic == rig.topics.scores and not found:
            found.append(json.loads(next(iter(records.values()))[0].value)["items"][0]["item"])
            dislike = record({"user": "u0", "item": found[0]}, rig.topics.dislikes)
            rig.worker._tasks[partition_of("u0", PARTITIONS)].inputs.note_hidden(
                {DISLIKE: [dislike]}
            )
        return await send(writer, records)

    found = []
    monkeypatch.setattr(ScoresWriter, "send", find_a_dislike_and_send)
    rig.client.click("u0", "i0")

    async def work():
        async with rig.working():
            await rig.until(lambda: rig.items_of("u0") and found[0] not in rig.items_of("u0"))

    asyncio.run(work())
    assert len(rig.items_of("u0")) == TOP_K


@pytest.mark.parametrize(("stalls", "lists"), [([], 2), (["An open transaction."], 100)])
def test_impressions_lists_wait_for_the_end_of_a_backlog_but_not_of_a_stall(
    monkeypatch, stalls, lists
):
    monkeypatch.setattr(score_publisher, "_BEHIND_AFTER_S", 0)
    behind, live = Mock(number=0), Mock(number=1)
    behind.inputs = Mock(queue=ScoringQueue(), is_behind=True, stall_sentences=lambda: stalls)
    live.inputs = Mock(queue=ScoringQueue(), is_behind=False, stall_sentences=list)
    live.inputs.queue.note_shown([f"u{n}" for n in range(100)], 0)
    publisher = score_publisher.ScorePublisher(load_settings(), Mock(published=[""]), Mock(), None)
    publisher._rank = rank = AsyncMock(return_value=([], {}))
    asyncio.run(publisher.publish_round([behind, live], None))
    assert len(rank.call_args.args[1]) == lists
