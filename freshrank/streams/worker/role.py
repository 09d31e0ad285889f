"""The worker: reads its users' events, publishes their lists, and commits their examples."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.runtime.executor import SerialExecutor
from freshrank.runtime.http_error import HttpError
from freshrank.runtime.metrics import Metrics
from freshrank.schema.events import IMPRESSION
from freshrank.schema.queries import Answer, FindSimilar, Inspect, Question, Ranked
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, raise_if_final
from freshrank.streams.topics.layout import Layout, ensure_topics, is_outdated
from freshrank.streams.worker.deferred_impressions import DeferredImpressions
from freshrank.streams.worker.list_topics import ListTopics
from freshrank.streams.worker.offsets import kind_of, worker_inputs
from freshrank.streams.worker.opening import OutdatedLayoutError
from freshrank.streams.worker.owned_partitions import OwnedPartitions
from freshrank.streams.worker.partition_task import PartitionTask
from freshrank.streams.worker.score_publisher import ScorePublisher
from freshrank.streams.worker.served_model import ServedModel
from freshrank.streams.worker.upkeep import Serving

_PACE_S = 0.01  # the least time between two fetches, while nothing waits
_CHORES_S = 0.002  # after which a brief round begins no further chore
_UPKEEP_EVERY_S, _UPKEEP_OVERDUE_S = 0.05, 0.5
_SURVEY_SESSIONS = 3  # between two looks at whether actions can be read by now
_DRAIN_S = 20  # for the last commits

_log = logging.getLogger(__name__)


class Worker:
    """The role that joins, ranks and commits for its assigned partitions.

    Requests read the model and the partitions' tasks too, so these change only in `_executor`.
    """

    exclusive = False

    def __init__(self, settings: Settings, layout: Layout, folder: Path, metrics: Metrics) -> None:
        self.group = layout.topics.workers
        self._settings = settings
        self._adopt(layout)
        self._executor = SerialExecutor()
        self._model = model = ServedModel(settings, layout.topics, self._executor, metrics)
        self._owned = OwnedPartitions(settings, folder, model.catalogue, self._executor)
        self._tasks = self._owned.tasks
        serving = Serving(model.catalogue, model.replica, lambda: model.arms)
        self._list_topics = ListTopics(settings, layout, serving, self._executor)
        self._lists = ScorePublisher(
            settings, self._list_topics, self._executor, metrics.feedback_to_list
        )
        self._deferred = DeferredImpressions()
        self._has_joined = False
        self._kept_up_at = 0.0

    async def start(self) -> None:
        await self._model.start()

    def unready(self) -> str | None:
        if not self._has_joined:
            return "the worker is loading the model or joining its group"
        restored = {number for number, task in self._tasks.items() if task.may_publish}
        waiting = ", ".join(map(str, sorted(self._owned.assigned - restored)))
        return f"the worker is restoring partitions {waiting}" if waiting else None

    def is_assigned(self, number: int) -> bool:
        return number in self._owned.assigned

    async def answer(self, number: int, question: Question, *, explain: bool) -> Answer:
        """On the same terms as publishing a list: as the owner, and knowing the dislikes."""

        def work() -> Answer:
            if isinstance(question, FindSimilar) and self._tasks:  # it needs only their clock
                return self._model.arms.similar(question, self._owned.serving_ms())
            task = self._tasks.get(number)
            if isinstance(question, FindSimilar) or task is None or not task.may_publish:
                raise HttpError(503, f"partition {number} is being restored")
            if not self._model.replica.has_ranker and not isinstance(question, Inspect):
                raise HttpError(503, "this worker lacks the published model's custom ranker")
            self._deferred.read_for(task)
            features = task.serving_features([str(question.user)])
            answer = self._model.arms.answer(question, features, explain=explain)
            if isinstance(answer, Ranked):
                task.served.note([answer])
            return answer

        return await self._executor.visit(work)

    def wanted(self) -> dict[TopicPartition, int]:
        wanted = map(self._deferred.wanted, self._tasks.values())
        return {tp: offset for own in wanted for tp, offset in own.items()}

    def patience_s(self) -> float:
        owes_lists = self._model.can_rank and self._lists.are_owed(self._tasks.values())
        if owes_lists or self._list_topics.has_work or self._owned.due():
            return 0
        return _PACE_S if self._model.expects_versions else 0.1

    async def assign(self, partitions: set[int]) -> None:
        self._has_joined, self._survey_after = True, 0.0
        await self._lists.wait()  # none may land after the next owner's
        await self._owned.assign(partitions)

    async def handle(self, bundle: Bundle) -> None:
        try:
            await self._lists.confirm()
            if bundle.error:
                raise bundle.error
            self._owned.collect_commits()
            if await self._is_outdated():
                return await self._switch(has_copies=False)
            try:
                await self._owned.open_assigned(self._layout)
            except OutdatedLayoutError:
                return await self._switch(has_copies=True)
            await self._model.read_items()
            await self._read_events(bundle)
            if misplaced := [
                t.inputs.misplaced for t in self._tasks.values() if t.inputs.misplaced
            ]:
                _log.info("The record at %s is not in its user's partition.", misplaced[0])
                await self._owned.commit_all()
                return await self._switch(has_copies=True)
            if not self._model.replica.has_ranker:
                self._lists.mend_instead(self._tasks.values())
            elif self._model.can_rank:
                await self._lists.publish_round(self._tasks.values(), self._model.arms)
            await self._do_chores(time.monotonic() - bundle.fetched_at)
            await self._rest(bundle)
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
            _log.warning("Reloading the committed state after trouble with Kafka: %r", trouble)
            await self._let_go()
            self._owned.delay_opening()

    async def close(self, *, drain: bool) -> None:
        """Events that the clock has not reached stay in Kafka, for the next owner."""
        try:
            if drain:
                async with asyncio.timeout(_DRAIN_S):
                    await self._lists.confirm()
                    await self._owned.commit_all()
        except KAFKA_TROUBLE as trouble:
            _log.warning("The next owner will begin at the commit before: %r", trouble)
        finally:
            await self._let_go()
            await self._model.stop()

    async def _let_go(self) -> None:
        await self._lists.abandon()
        await self._owned.close_all()
        await self._list_topics.disconnect()

    def _adopt(self, layout: Layout) -> None:
        self._layout, self.topics = layout, tuple(worker_inputs(layout))
        self._survey_after = 0.0
        if layout.unread:
            _log.warning("%s", layout.why_unread)
        elif layout.topics.actions != layout.topics.name("actions"):
            _log.info("Native actions are read from %s.", layout.topics.actions)

    async def _is_outdated(self) -> bool:
        """A worker that switches leaves the group, and a topic that grows changes it too, so a
        rebalance is the time to ask. Only an unread topic must be asked about again and again."""
        if time.monotonic() < self._survey_after:
            return False
        if await asyncio.to_thread(is_outdated, self._settings, self._layout):
            return True
        wait_s = _SURVEY_SESSIONS * self._settings.session_timeout.seconds
        self._survey_after = time.monotonic() + wait_s if self._layout.unread else math.inf
        return False

    async def _switch(self, *, has_copies: bool) -> None:
        """To the topics as they are now. If it must read others, it joins its group anew."""
        await self._let_go()
        topics = self.topics
        self._adopt(await asyncio.to_thread(ensure_topics, self._settings, has_copies=has_copies))
        if self.topics != topics:
            self._owned.assigned, self._has_joined = set(), False

    async def _read_events(self, bundle: Bundle) -> None:
        shown = [
            name for name, n in worker_inputs(self._layout).items() if kind_of(n) == IMPRESSION
        ]
        reading = partial(self._deferred.read, bundle, self._tasks, shown)
        await self._executor.take_for(sum(len(x.records) for x in bundle.slices.values()), reading)

    async def _do_chores(self, round_s: float) -> None:
        """After the round, so that feedback which has been read waits for none of them. A brief
        round is followed by one long chore at most, and the next round is so much the shorter."""
        model, owned, spent_s = self._model, self._owned, 0.0
        most_s = max(_CHORES_S, round_s / 2)
        await model.read_models()
        if model.has_versions:
            spent_s += await self._do(model.load_versions)
        if time.monotonic() - self._kept_up_at >= _UPKEEP_OVERDUE_S:
            spent_s += await self._do(self._keep_up)
        for task in owned.due():
            if spent_s < most_s or owned.is_overdue(task):
                spent_s += await self._do(partial(self._begin_commit, task))
        is_due = time.monotonic() - self._kept_up_at >= _UPKEEP_EVERY_S
        if spent_s < most_s and (is_due or self._list_topics.has_work or self._lists.is_idle):
            spent_s += await self._do(self._keep_up)
        self._lists.budget.note_other_work(spent_s)

    async def _do(self, chore: Callable[[], Awaitable[None]]) -> float:
        """Return how long it took. The round's lists land first: no tombstone or mended list may
        overtake them."""
        await self._lists.confirm()
        started = time.monotonic()
        await chore()
        return time.monotonic() - started

    async def _keep_up(self) -> None:
        await self._lists.pass_over(self._tasks.values())
        can_rank = self._model.can_rank
        await self._list_topics.step(self._tasks, self._owned.assigned, can_rank=can_rank)
        self._kept_up_at = time.monotonic()

    async def _begin_commit(self, task: PartitionTask) -> None:
        def prepare() -> None:
            self._deferred.read_for(task)
            task.model_stalls = self._model.replica.stalls + self._model.arms.stalls
            task.arm_faults = self._model.arms.faults

        await self._executor.take_briefly(prepare)
        self._list_topics.note_commit(task, *await self._owned.begin_commit(task))

    async def _rest(self, bundle: Bundle) -> None:
        """Fetching again at once would spend all spare time, the broker's too, on tiny rounds."""
        if bundle.is_live and time.monotonic() < bundle.fetched_at + _PACE_S:
            await self._lists.confirm()
            if self.patience_s():
                await asyncio.sleep(bundle.fetched_at + _PACE_S - time.monotonic())
