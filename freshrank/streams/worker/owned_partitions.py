"""The partitions that a worker is assigned: opens them, commits them in turn, and lets them go."""

import asyncio
import logging
import shutil
import time
from operator import attrgetter
from pathlib import Path

from freshrank.config import Settings
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.events import BEGINNING
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.transactions import RETRY_S
from freshrank.streams.kafka.waiting import cancel, finish_all
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.partition_task import Commit, PartitionTask
from freshrank.streams.worker.rekeying.frontiers import Frontiers

_OVERDUE = 1.5  # intervals between commits, which is still within the session timeout

_log = logging.getLogger(__name__)


class OwnedPartitions:
    """A `PartitionTask` for each assigned partition.

    Restores and commits run beside the worker's loop, which they must not stop.
    """

    def __init__(
        self, settings: Settings, folder: Path, catalogue: Catalogue, executor: SerialExecutor
    ) -> None:
        self.assigned: set[int] = set()
        self.tasks: dict[int, PartitionTask] = {}  # of those that are open
        self._settings, self._folder = settings, folder
        self._catalogue, self._executor = catalogue, executor
        self._opening: dict[int, asyncio.Task[PartitionTask]] = {}
        self._committing: dict[int, asyncio.Task[None]] = {}
        self._frontiers: Frontiers | None = None
        self._following: asyncio.Task[None] | None = None
        self._open_after = 0.0

    def serving_ms(self) -> int:
        """Before any event, items age by the wall time."""
        times = [task.inputs.serving_ms() for task in list(self.tasks.values())]
        return max((at_ms for at_ms in times if at_ms != BEGINNING), default=now_ms())

    async def assign(self, numbers: set[int]) -> None:
        self.assigned = numbers
        await self._drop({*self.tasks, *self._opening} - numbers)
        # A copy that nobody keeps up to date would outlive the erasure of its users.
        for folder in self._folder.glob("partition-*"):
            if int(folder.name.removeprefix("partition-")) not in numbers:
                await asyncio.to_thread(shutil.rmtree, folder)

    async def open_assigned(self, layout: Layout) -> None:
        """Begin the restores that are owed, and take up those that have ended."""
        if layout.has_copies and not self._frontiers:
            self._frontiers = Frontiers(self._settings, layout)
            self._following = asyncio.create_task(self._frontiers.follow())
        if self._following and self._following.done():
            self._following.result()
        if time.monotonic() >= self._open_after:
            for number in self.assigned - {*self.tasks, *self._opening}:
                opening = PartitionTask.open(
                    self._settings, layout, number, self._folder, self._frontiers
                )
                self._opening[number] = asyncio.create_task(opening)
        opened = [number for number, task in self._opening.items() if task.done()]
        for number in opened:
            task = self._opening.pop(number).result()
            task.catalogue = self._catalogue
            task.worker_ms, self.tasks[number] = self.serving_ms, task
        if opened and not self._opening:
            _log.info("Worker ready on partitions %s.", ", ".join(map(str, sorted(self.tasks))))

    async def close_all(self) -> None:
        """They stay assigned, and are opened again from their last commits."""
        following, self._following, self._frontiers = self._following, None, None
        await cancel(following)
        await self._drop({*self.tasks, *self._opening})

    def delay_opening(self) -> None:
        self._open_after = time.monotonic() + RETRY_S

    def due(self) -> list[PartitionTask]:
        """Those that should commit now, the latest first."""
        tasks = self.tasks.values()
        due = [t for t in tasks if t.commit_due_ratio >= 1 and t.number not in self._committing]
        return sorted(due, key=attrgetter("commit_due_ratio"), reverse=True)

    def is_overdue(self, task: PartitionTask) -> bool:
        """Its commit cannot wait for a round, since it is also the proof that it may publish."""
        return task.commit_due_ratio >= _OVERDUE

    async def begin_commit(self, task: PartitionTask) -> tuple[Commit, asyncio.Task[None]]:
        if task.inputs.is_behind:
            commit = await self._executor.take(task.advance)
        else:
            commit = await self._executor.take_for(task.inputs.merge.waiting(), task.advance)
        self._committing[task.number] = asyncio.create_task(task.commit(commit, self._executor))
        return commit, self._committing[task.number]

    def collect_commits(self) -> None:
        """Raise what went wrong in any that has ended."""
        for number in [number for number, task in self._committing.items() if task.done()]:
            self._committing.pop(number).result()

    async def commit_all(self) -> None:
        running, self._committing = self._committing, {}
        await finish_all(running.values())
        commits = await self._executor.take(lambda: [(t, t.advance()) for t in self.tasks.values()])
        await finish_all([task.commit(commit, self._executor) for task, commit in commits])

    async def _drop(self, numbers: set[int]) -> None:
        tasks = [self.tasks.pop(number) for number in numbers & self.tasks.keys()]
        # To the next owner, a commit that is cut short looks like a crash.
        committing = [self._committing.pop(number) for number in numbers & self._committing.keys()]
        await cancel(*committing)
        # Cancelling could leave a store open in a thread, so a restore is allowed to finish.
        opening = [self._opening.pop(number) for number in numbers & self._opening.keys()]
        opened = await asyncio.gather(*opening, return_exceptions=True)
        tasks += [task for task in opened if isinstance(task, PartitionTask)]
        await self._executor.wait()  # a request may still be reading one of them
        await finish_all([task.close() for task in tasks])
