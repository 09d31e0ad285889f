"""The worker: reads its users' events, publishes their lists, and commits their examples."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

import msgspec
from aiokafka import AIOKafkaProducer, ConsumerRecord, TopicPartition

from freshrank.columns import concat
from freshrank.config import Settings
from freshrank.core.answers import Answers
from freshrank.core.knowledge import Knowledge
from freshrank.core.scorer import Scorer
from freshrank.messages import Ranking
from freshrank.questions import Answer, Question
from freshrank.state.catalogue import Catalogue
from freshrank.streams.connection import connection_options
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.fetching import Follower
from freshrank.streams.inputs import kinds_by_topic
from freshrank.streams.replica import Replica, read_items
from freshrank.streams.router import Router
from freshrank.streams.shard import HandedOverError, Shard
from freshrank.streams.topics import Layout, ensure_topics, must_route
from freshrank.streams.transactions import KAFKA_TROUBLE, RETRY_S, abandon, raise_if_final
from freshrank.streams.waiting import finish_all
from freshrank.web.meters import Meters
from freshrank.web.replies import RefusalError
from freshrank.web.turn import Turn

_USERS_AT_ONCE = 32
_SCORING_SHARE_WHEN_BEHIND = 0.1
_PUBLISH_TIMEOUT_S = 10
_log = logging.getLogger(__name__)


class Worker:
    """Requests read the model and the shards too, so these change only in `_turn`."""

    exclusive = False

    def __init__(self, settings: Settings, layout: Layout, folder: Path, meters: Meters) -> None:
        self.group = layout.topics.workers
        self.topics = tuple(kinds_by_topic(layout.inputs))
        self._settings = settings
        self._layout = layout
        self._folder = folder
        self._meters = meters
        self._catalogue = Catalogue(settings.max_catalogue)
        knowledge = Knowledge(settings, "cpu")
        meters.served_version.set_function(lambda: knowledge.version)
        self._replica = Replica(knowledge)
        self._scorer = Scorer(settings, knowledge, self._catalogue)
        self._answers = Answers(settings, knowledge, self._catalogue, self._scorer)
        self._turn = Turn()
        self._knows_items = False
        self._items = Follower(settings, layout.topics.items)
        self._models = Follower(settings, layout.topics.models)
        self._producer: AIOKafkaProducer | None = None
        self._has_joined = False
        self._assigned: set[int] = set()
        self._shards: dict[int, Shard] = {}
        self._opening: dict[int, asyncio.Task[Shard]] = {}
        self._router: Router | None = None
        self._has_rebalanced = False
        self._scored_at: dict[int, float] = {}
        self._open_after = self._score_after = self._commit_after = 0.0

    async def start(self) -> None:
        await self._items.start()
        await self._models.start()
        async for records in self._items.catch_up():
            read_items(self._catalogue, records)
        async for records in self._models.catch_up():
            self._replica.read(records)

    def unready(self) -> str | None:
        if not self._has_joined:
            return "the worker is loading the model or joining its group"
        restored = {number for number, shard in self._shards.items() if shard.may_publish}
        waiting = ", ".join(map(str, sorted(self._assigned - restored)))
        return f"the worker is restoring partitions {waiting}" if waiting else None

    def is_assigned(self, number: int) -> bool:
        return number in self._assigned

    async def answer(self, number: int, question: Question, *, explain: bool) -> Answer:
        """On the same terms as publishing a list: as the owner, and knowing the dislikes."""

        def work() -> Answer:
            shard = self._shards.get(number)
            if shard is None or not shard.may_publish:
                raise RefusalError(503, f"this user's partition, {number}, is being restored")
            return self._answers.answer(question, shard.record(str(question.user)), explain=explain)

        return await self._turn.visit(work)

    def wanted(self) -> dict[TopicPartition, int]:
        shards = self._shards.values()
        return {tp: offset for shard in shards for tp, offset in shard.inputs.wanted().items()}

    def patience_s(self) -> float:
        return 0 if self._next_to_score() else 0.1

    async def assign(self, partitions: set[int]) -> None:
        self._assigned, self._has_joined, self._has_rebalanced = partitions, True, True
        await self._drop({*self._shards, *self._opening} - partitions)
        # A copy that nobody keeps up to date would outlive the erasure of its users.
        for folder in self._folder.glob("partition-*"):
            if int(folder.name.removeprefix("partition-")) not in partitions:
                await asyncio.to_thread(shutil.rmtree, folder)

    async def handle(self, bundle: Bundle) -> None:
        try:
            if bundle.error:
                raise bundle.error
            if await self._is_rerouted():
                return await self._switch()
            try:
                await self._open_assigned()
            except HandedOverError:
                return await self._switch()
            items, models = await self._items.poll(), await self._models.poll()
            await self._turn.take(lambda: self._read(bundle, items, models))
            if misplaced := [
                s.inputs.misplaced for s in self._shards.values() if s.inputs.misplaced
            ]:
                _log.info("The record at %s is not in its user's partition.", misplaced[0])
                await self._commit()
                return await self._switch()
            await self._score()
            if time.monotonic() >= self._commit_after:
                await self._commit()
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
            _log.warning("Reloading the committed state after trouble with Kafka: %r", trouble)
            await self._let_go()
            self._open_after = time.monotonic() + RETRY_S

    async def close(self, *, drain: bool) -> None:
        """Events that the clock has not reached stay in Kafka, for the next owner."""
        try:
            if drain:
                await self._commit()
        except KAFKA_TROUBLE as trouble:
            _log.warning("The next owner will begin at the commit before: %r", trouble)
        finally:
            await self._let_go()
            await self._items.stop()
            await self._models.stop()

    async def _let_go(self) -> None:
        """The producer goes too, so that no list it still holds can land after a newer one."""
        await self._drop({*self._shards, *self._opening})
        producer, self._producer = self._producer, None
        if producer:
            await abandon(producer)

    async def _is_rerouted(self) -> bool:
        """A worker that switches leaves the group, and a topic that grows changes it too, so a
        rebalance is the only time to ask."""
        if self._layout.routed or not self._has_rebalanced:
            return False
        if await asyncio.to_thread(must_route, self._settings):
            return True
        self._has_rebalanced = False
        return False

    async def _switch(self) -> None:
        """Each partition hands its offsets to the router when it is next opened."""
        _log.info("Switching to re-keyed topics, for good.")
        await self._let_go()
        self._layout = await asyncio.to_thread(ensure_topics, self._settings, routed=True)
        self._assigned, self.topics = set(), tuple(kinds_by_topic(self._layout.inputs))
        self._has_joined = False

    async def _open_assigned(self) -> None:
        if self._router:
            self._router.check()
        # A restore runs beside the other partitions' work, which it must not stop.
        if time.monotonic() >= self._open_after:
            for number in self._assigned - {*self._shards, *self._opening}:
                opening = Shard.open(self._settings, self._layout, number, self._folder)
                self._opening[number] = asyncio.create_task(opening)
        opened = [number for number, task in self._opening.items() if task.done()]
        for number in opened:
            self._shards[number] = self._opening.pop(number).result()
        if opened and not self._opening:
            _log.info("Worker ready on partitions %s.", ", ".join(map(str, sorted(self._shards))))
        if self._layout.routed and 0 in self._shards and not self._router:
            self._router = await Router.start(self._settings, self._layout)

    async def _drop(self, numbers: set[int]) -> None:
        if 0 in numbers and self._router:
            router, self._router = self._router, None
            await router.stop()
        shards = [self._shards.pop(number) for number in numbers & self._shards.keys()]
        # Cancelling could leave a store open in a thread, so a restore is allowed to finish.
        opening = [self._opening.pop(number) for number in numbers & self._opening.keys()]
        opened = await asyncio.gather(*opening, return_exceptions=True)
        shards += [shard for shard in opened if isinstance(shard, Shard)]
        await self._turn.wait()  # a request may still be reading one of them
        await finish_all([shard.close() for shard in shards])

    def _read(
        self, bundle: Bundle, items: list[ConsumerRecord], models: list[ConsumerRecord]
    ) -> None:
        read_items(self._catalogue, items)  # the trainer writes their dead letters
        self._meters.window_to_weights.stop(self._replica.read(models))
        self._knows_items = self._scorer.knows_items
        for (topic, number), fetched in bundle.slices.items():
            if number in self._shards:
                self._shards[number].inputs.read(topic, fetched, bundle.fetched_at)

    def _next_to_score(self) -> list[Shard]:
        """Those with dislikes, else all that have anyone waiting, the longest unserved first."""
        if time.monotonic() < self._score_after or not self._knows_items:
            return []
        ready = [s for s in self._shards.values() if s.inputs.queue and s.may_publish]
        urgent = [shard for shard in ready if shard.inputs.queue.disliked]
        return sorted(urgent or ready, key=lambda shard: self._scored_at.get(shard.number, 0))

    async def _score(self) -> None:
        started, room = time.monotonic(), _USERS_AT_ONCE
        chosen: dict[Shard, list[str]] = {}
        for shard in self._next_to_score():
            if room:
                chosen[shard] = shard.inputs.queue.first(room)
                room -= len(chosen[shard])
        if not chosen:
            return
        rankings = await self._turn.take(lambda: self._rank(chosen))
        if not all(shard.may_publish for shard in chosen):
            return  # a process that was frozen while it ranked may have lost its partitions
        await self._publish(rankings)
        now = time.monotonic()
        for shard, users in chosen.items():
            self._meters.feedback_to_list.stop(shard.inputs.queue.served(users, now))
            self._scored_at[shard.number] = now
        if any(shard.inputs.is_behind for shard in self._shards.values()):
            self._score_after = started + (now - started) / _SCORING_SHARE_WHEN_BEHIND

    def _rank(self, chosen: dict[Shard, list[str]]) -> list[Ranking]:
        present = concat([shard.present(users) for shard, users in chosen.items()])
        return self._scorer.rank([user for users in chosen.values() for user in users], present)

    async def _publish(self, rankings: list[Ranking]) -> None:
        topic = self._layout.topics.scores
        async with asyncio.timeout(_PUBLISH_TIMEOUT_S):
            if self._producer is None:
                self._producer = AIOKafkaProducer(
                    **connection_options(self._settings),
                    enable_idempotence=True,
                    max_batch_size=256 * 1024,
                )
                await self._producer.start()
            sends = [
                await self._producer.send(topic, msgspec.json.encode(one), one.user.encode())
                for one in rankings
            ]
            await asyncio.gather(*sends)

    async def _commit(self) -> None:
        self._commit_after = time.monotonic() + self._settings.commit_interval.seconds
        changed = await self._turn.take(lambda: [(s, s.advance()) for s in self._shards.values()])
        await finish_all(
            [shard.commit(records, self._turn) for shard, records in changed if records]
        )
