"""Chooses whose lists a worker makes next, and publishes them outside any transaction."""

import asyncio
import time
from collections.abc import Collection
from itertools import groupby
from operator import itemgetter

import msgspec
from aiokafka import AIOKafkaProducer

from freshrank.columns import concat
from freshrank.config import Settings
from freshrank.core.queue import Ration, choose
from freshrank.core.scorer import Scorer, Shortlist
from freshrank.messages import Ranking
from freshrank.streams.connection import connection_options
from freshrank.streams.shard import Shard
from freshrank.streams.transactions import abandon
from freshrank.web.meters import Clock
from freshrank.web.turn import Turn

# New feedback waits for the round in progress, and a request for the job in progress.
_LISTS_IN_A_ROUND, _SMALL_ROUND, _USERS_IN_A_JOB = 32, 4, 8
_USERS_IN_A_JOB_WHEN_BEHIND = 32
_PUBLISH_TIMEOUT_S = 10

_Chosen = list[tuple[Shard, str]]


class Lists:
    def __init__(
        self, settings: Settings, topic: str, scorer: Scorer, turn: Turn, freshness: Clock
    ) -> None:
        self._settings = settings
        self._topic = topic
        self._scorer = scorer
        self._turn = turn
        self._freshness = freshness
        self._ration = Ration(settings.lists_when_behind)
        self._served_at: dict[int, float] = {}
        self._producer: AIOKafkaProducer | None = None

    def are_owed(self, shards: Collection[Shard]) -> bool:
        """Whether a round would have work to do, that need not wait for its ration."""
        if any(shard.inputs.is_behind for shard in shards):
            return False
        return any(not shard.inputs.queue.is_empty and shard.may_publish for shard in shards)

    async def publish_round(self, shards: Collection[Shard]) -> None:
        started = time.monotonic()
        if is_behind := any(shard.inputs.is_behind for shard in shards):
            room, stride = self._ration.available(started), _USERS_IN_A_JOB_WHEN_BEHIND
            is_worth_it = room >= min(stride, self._settings.lists_when_behind)
            chosen = self._choose(shards, room, room) if is_worth_it else []
        else:
            chosen = self._choose(shards, _LISTS_IN_A_ROUND, _SMALL_ROUND)
            stride = _USERS_IN_A_JOB
        rankings: list[Ranking] = []
        for start in range(0, len(chosen), stride):
            rankings += await self._rank(chosen[start : start + stride])
        # A process that was frozen while it ranked may have lost its partitions.
        if not chosen or not all(shard.may_publish for shard, _ in chosen):
            return
        if is_behind:
            self._ration.spend(len(chosen), started, time.monotonic())
        await self._publish(rankings)
        for shard, users in _by_shard(chosen):
            self._served_at[shard.number] = now = time.monotonic()
            self._freshness.stop(shard.inputs.queue.served(users, now))

    async def disconnect(self) -> None:
        """At once, so that no list still held here can land after a newer one."""
        producer, self._producer = self._producer, None
        if producer:
            await abandon(producer)

    def _choose(self, shards: Collection[Shard], most: int, filled_to: int) -> _Chosen:
        """From the shard that has gone unserved for longest."""
        ready = [s for s in shards if not s.inputs.queue.is_empty and s.may_publish]
        ready.sort(key=lambda shard: self._served_at.get(shard.number, 0))
        return choose({shard: shard.inputs.queue for shard in ready}, most, filled_to)

    async def _rank(self, chosen: _Chosen) -> list[Ranking]:
        """In two jobs, so that a request waits for only one of them."""

        def retrieve() -> Shortlist:
            parts = [shard.present(users) for shard, users in _by_shard(chosen)]
            return self._scorer.shortlist(concat(parts))

        users, shortlist = [user for _, user in chosen], await self._turn.take(retrieve)
        return await self._turn.take(lambda: self._scorer.order(users, shortlist))

    async def _publish(self, rankings: list[Ranking]) -> None:
        async with asyncio.timeout(_PUBLISH_TIMEOUT_S):
            if self._producer is None:
                self._producer = AIOKafkaProducer(
                    **connection_options(self._settings),
                    enable_idempotence=True,
                    max_batch_size=256 * 1024,
                )
                await self._producer.start()
            sends = [
                await self._producer.send(self._topic, msgspec.json.encode(one), one.user.encode())
                for one in rankings
            ]
            await asyncio.gather(*sends)


def _by_shard(chosen: _Chosen) -> list[tuple[Shard, list[str]]]:
    return [(shard, [user for _, user in run]) for shard, run in groupby(chosen, itemgetter(0))]
