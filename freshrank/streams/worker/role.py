"""The worker: reads its users' events, publishes their lists, and commits their examples."""

import asyncio
import logging
import math
import shutil
import time
from functools import partial
from operator import attrgetter
from pathlib import Path

from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core.serving.arms import Arms
from freshrank.runtime.executor import SerialExecutor
from freshrank.runtime.http_error import HttpError
from freshrank.runtime.metrics import Metrics
from freshrank.schema.events import BEGINNING
from freshrank.schema.queries import Answer, FindSimilar, Inspect, Question, Ranked
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S, raise_if_final
from freshrank.streams.kafka.waiting import cancel, finish_all
from freshrank.streams.topics.layout import Layout, ensure_topics, is_outdated
from freshrank.streams.topics.replica import Replica, Update, read_items
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.list_topics import ListTopics
from freshrank.streams.worker.offsets import worker_inputs
from freshrank.streams.worker.partition_task import HandedOverError, PartitionTask
from freshrank.streams.worker.repartitioner import Repartitioner
from freshrank.streams.worker.rereading import ItemRereader
from freshrank.streams.worker.score_publisher import ScorePublisher
from freshrank.streams.worker.upkeep import Serving

_PACE_S = 0.02  # the least time between two fetches, while nothing waits
_SURVEY_SESSIONS = 3  # between two looks at whether actions can be read by now
_DRAIN_S = 20  # for the last commits
_OVERDUE = 1.5  # intervals between commits, which is still within the session timeout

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
        self._folder = folder
        self._metrics = metrics
        self._catalogue = Catalogue(settings.max_catalogue, settings.declared)
        self._replica = Replica(settings)
        metrics.served_version.set_function(lambda: self._replica.bundle.version)
        self._arms = Arms(self._replica.bundle, self._catalogue)
        self._executor = SerialExecutor()
        serving = Serving(self._catalogue, self._replica, lambda: self._arms)
        self._list_topics = ListTopics(settings, layout, serving, self._executor)
        self._lists = ScorePublisher(
            settings, self._list_topics, self._executor, metrics.feedback_to_list
        )
        self._knows_items = False
        self._items = TopicReader(settings, layout.topics.items)
        self._rereader = ItemRereader(
            settings, layout.topics.items, self._catalogue, self._executor
        )
        self._models = TopicReader(settings, layout.topics.models)
        self._has_joined = False
        self._assigned: set[int] = set()
        self._tasks: dict[int, PartitionTask] = {}
        self._opening: dict[int, asyncio.Task[PartitionTask]] = {}
        self._committing: dict[int, asyncio.Task[None]] = {}
        self._repartitioner: Repartitioner | None = None
        self._open_after = 0.0

    async def start(self) -> None:
        await self._items.start()
        await self._models.start()
        async for records in self._items.catch_up():
            read_items(self._catalogue, records)
        async for records in self._models.catch_up():
            for update in await asyncio.to_thread(self._replica.decode, records):
                self._load(update)
        await self._rereader.follow(self._replica.bundle.settings.declared)

    def unready(self) -> str | None:
        if not self._has_joined:
            return "the worker is loading the model or joining its group"
        restored = {number for number, task in self._tasks.items() if task.may_publish}
        waiting = ", ".join(map(str, sorted(self._assigned - restored)))
        return f"the worker is restoring partitions {waiting}" if waiting else None

    def is_assigned(self, number: int) -> bool:
        return number in self._assigned

    async def answer(self, number: int, question: Question, *, explain: bool) -> Answer:
        """On the same terms as publishing a list: as the owner, and knowing the dislikes."""

        def work() -> Answer:
            if isinstance(question, FindSimilar) and self._tasks:  # it needs only their clock
                return self._arms.similar(question, self._serving_ms())
            task = self._tasks.get(number)
            if isinstance(question, FindSimilar) or task is None or not task.may_publish:
                raise HttpError(503, f"partition {number} is being restored")
            if not self._replica.has_ranker and not isinstance(question, Inspect):
                raise HttpError(503, "this worker lacks the published model's custom ranker")
            features = task.serving_features([str(question.user)])
            answer = self._arms.answer(question, features, explain=explain)
            if isinstance(answer, Ranked):
                task.served.note([answer])
            return answer

        return await self._executor.visit(work)

    def wanted(self) -> dict[TopicPartition, int]:
        tasks = self._tasks.values()
        return {tp: offset for task in tasks for tp, offset in task.inputs.wanted().items()}

    def patience_s(self) -> float:
        owes_lists = self._can_rank and self._lists.are_owed(self._tasks.values())
        return 0 if owes_lists or self._list_topics.has_work or self._due_tasks() else 0.1

    async def assign(self, partitions: set[int]) -> None:
        self._assigned, self._has_joined, self._survey_after = partitions, True, 0.0
        await self._drop({*self._tasks, *self._opening} - partitions)
        # A copy that nobody keeps up to date would outlive the erasure of its users.
        for folder in self._folder.glob("partition-*"):
            if int(folder.name.removeprefix("partition-")) not in partitions:
                await asyncio.to_thread(shutil.rmtree, folder)

    async def handle(self, bundle: Bundle) -> None:
        try:
            if bundle.error:
                raise bundle.error
            self._collect_commits()
            if await self._is_outdated():
                return await self._switch(routed=False)
            try:
                await self._open_assigned()
            except HandedOverError:
                return await self._switch(routed=True)
            await self._read_items()
            await self._read_events(bundle)
            if misplaced := [
                t.inputs.misplaced for t in self._tasks.values() if t.inputs.misplaced
            ]:
                _log.info("The record at %s is not in its user's partition.", misplaced[0])
                await self._commit_all()
                return await self._switch(routed=True)
            if not self._replica.has_ranker:
                self._lists.mend_instead(self._tasks.values())
            elif self._knows_items:
                await self._lists.publish_round(self._tasks.values(), self._arms)
            await self._do_chores()
            await self._rest(bundle)
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
            _log.warning("Reloading the committed state after trouble with Kafka: %r", trouble)
            await self._let_go()
            self._open_after = time.monotonic() + RETRY_S

    async def close(self, *, drain: bool) -> None:
        """Events that the clock has not reached stay in Kafka, for the next owner."""
        try:
            if drain:
                async with asyncio.timeout(_DRAIN_S):
                    await self._commit_all()
        except KAFKA_TROUBLE as trouble:
            _log.warning("The next owner will begin at the commit before: %r", trouble)
        finally:
            await self._let_go()
            await self._items.stop()
            await self._models.stop()

    @property
    def _can_rank(self) -> bool:
        return self._knows_items and self._replica.has_ranker

    def _serving_ms(self) -> int:
        """Before any event, items age by the wall time."""
        times = [task.inputs.serving_ms() for task in list(self._tasks.values())]
        return max((at_ms for at_ms in times if at_ms != BEGINNING), default=now_ms())

    async def _let_go(self) -> None:
        await self._drop({*self._tasks, *self._opening})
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

    async def _switch(self, *, routed: bool) -> None:
        """If re-keying begins, each partition hands over its offsets when it is next opened."""
        await self._let_go()
        topics, was_routed = self.topics, self._layout.routed
        self._adopt(await asyncio.to_thread(ensure_topics, self._settings, routed=routed))
        if self._layout.routed and not was_routed:
            _log.info("Switching to re-keyed topics, for good.")
        if self.topics != topics:
            self._assigned, self._has_joined = set(), False

    async def _open_assigned(self) -> None:
        if self._repartitioner:
            self._repartitioner.check()
        # A restore runs beside the other partitions' work, which it must not stop.
        if time.monotonic() >= self._open_after:
            for number in self._assigned - {*self._tasks, *self._opening}:
                opening = PartitionTask.open(self._settings, self._layout, number, self._folder)
                self._opening[number] = asyncio.create_task(opening)
        opened = [number for number, task in self._opening.items() if task.done()]
        for number in opened:
            task = self._opening.pop(number).result()
            task.catalogue = self._catalogue
            task.worker_ms, self._tasks[number] = self._serving_ms, task
        if opened and not self._opening:
            _log.info("Worker ready on partitions %s.", ", ".join(map(str, sorted(self._tasks))))
        if self._layout.routed and 0 in self._tasks and not self._repartitioner:
            self._repartitioner = await Repartitioner.start(self._settings, self._layout)

    async def _drop(self, numbers: set[int]) -> None:
        if 0 in numbers and self._repartitioner:
            repartitioner, self._repartitioner = self._repartitioner, None
            await repartitioner.stop()
        tasks = [self._tasks.pop(number) for number in numbers & self._tasks.keys()]
        # To the next owner, a commit that is cut short looks like a crash.
        committing = [self._committing.pop(number) for number in numbers & self._committing.keys()]
        await cancel(*committing)
        # Cancelling could leave a store open in a thread, so a restore is allowed to finish.
        opening = [self._opening.pop(number) for number in numbers & self._opening.keys()]
        opened = await asyncio.gather(*opening, return_exceptions=True)
        tasks += [task for task in opened if isinstance(task, PartitionTask)]
        await self._executor.wait()  # a request may still be reading one of them
        await finish_all([task.close() for task in tasks])

    async def _do_chores(self) -> None:
        """After the round, so that feedback which has been read waits for none of them. The next
        round is so much the shorter, and a commit that can wait does not follow a new version."""
        started = time.monotonic()
        has_loaded = await self._read_models()
        await self._lists.pass_over(self._tasks.values())
        await self._list_topics.step(self._tasks, self._assigned, can_rank=self._can_rank)
        await self._begin_commits(only_overdue=has_loaded)
        self._lists.budget.note_other_work(time.monotonic() - started)

    async def _read_items(self) -> None:
        """What a poll returns is applied before the next can fail, or it would be lost."""
        executor = self._executor
        if items := await self._items.poll():  # the trainer writes their dead letters
            await executor.take_for(len(items), lambda: read_items(self._catalogue, items))
        if items or not self._knows_items:
            self._knows_items = await executor.take(lambda: self._arms.knows_items)

    async def _read_models(self) -> bool:
        """Return whether a version was loaded."""
        executor = self._executor
        models = await self._models.poll()
        updates = await asyncio.to_thread(self._replica.decode, models) if models else []
        for update in updates:
            await executor.take(partial(self._load, update))
            closed_ms = update.version.closed_ms
            self._metrics.window_to_weights.stop([closed_ms] if closed_ms else [])
        await self._rereader.follow(self._replica.bundle.settings.declared)
        for task in self._tasks.values():
            task.model_stalls = self._replica.stalls + self._arms.stalls
            task.arm_faults = self._arms.faults
        if updates:
            await executor.take(self._arms.catch_up)
            self._knows_items = await executor.take_briefly(lambda: self._arms.knows_items)
        return bool(updates)

    def _load(self, update: Update) -> None:
        before = self._replica.bundle
        self._replica.load(update)
        if self._replica.bundle is not before:
            self._arms = Arms(self._replica.bundle, self._catalogue)
        self._arms.follow()

    async def _read_events(self, bundle: Bundle) -> None:
        def read() -> None:
            for (topic, number), fetched in bundle.slices.items():
                if number in self._tasks:
                    self._tasks[number].inputs.read(topic, fetched, bundle.fetched_at)

        await self._executor.take_for(sum(len(one.records) for one in bundle.slices.values()), read)

    async def _begin_commits(self, *, only_overdue: bool) -> None:
        """One task at a time, so that no list waits for many joins, unless more are overdue: a
        commit is also the proof that a task may publish."""
        due = sorted(self._due_tasks(), key=attrgetter("commit_due_ratio"), reverse=True)
        overdue = [task for task in due if task.commit_due_ratio >= _OVERDUE]
        for task in overdue if overdue or only_overdue else due[:1]:
            commit = await self._executor.take(task.advance)
            committing = asyncio.create_task(task.commit(commit, self._executor))
            self._committing[task.number] = committing
            self._list_topics.note_commit(task, commit, committing)

    async def _rest(self, bundle: Bundle) -> None:
        """Fetching again at once would spend all spare time, the broker's too, on tiny rounds."""
        if bundle.is_live and self.patience_s():
            await asyncio.sleep(bundle.fetched_at + _PACE_S - time.monotonic())

    def _due_tasks(self) -> list[PartitionTask]:
        tasks = self._tasks.values()
        return [t for t in tasks if t.commit_due_ratio >= 1 and t.number not in self._committing]

    def _collect_commits(self) -> None:
        """Raise what went wrong in any that has ended."""
        for number in [number for number, task in self._committing.items() if task.done()]:
            self._committing.pop(number).result()

    async def _commit_all(self) -> None:
        running, self._committing = self._committing, {}
        await finish_all(running.values())
        commits = await self._executor.take(
            lambda: [(t, t.advance()) for t in self._tasks.values()]
        )
        await finish_all([task.commit(commit, self._executor) for task, commit in commits])
