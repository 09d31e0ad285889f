"""The topics of lists that a worker answers for: one for each surface, and the default lists."""

import asyncio
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from freshrank.config import Settings
from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.runtime.executor import SerialExecutor
from freshrank.streams.kafka.waiting import finish_all
from freshrank.streams.topics.layout import Layout, can_mend
from freshrank.streams.worker.default_lists import DefaultLists
from freshrank.streams.worker.partition_task import Commit, PartitionTask
from freshrank.streams.worker.upkeep import Serving, Upkeep

_log = logging.getLogger(__name__)


class ListTopics:
    """An `Upkeep` for each published surface, and one for each that is retired.

    A surface is retired if a partition has published it and the settings no longer do. Nothing
    would keep its lists fit, or erase them with their users, so they are withdrawn.
    """

    def __init__(
        self, settings: Settings, layout: Layout, serving: Serving, executor: SerialExecutor
    ) -> None:
        self._settings, self._topics, self._serving = settings, layout.topics, serving
        self._make = partial(Upkeep, settings, layout, serving, executor)
        self.published = {name: self._make(name) for name in settings.published_surfaces}
        self._retired: dict[str, Upkeep] = {}
        self._default_lists = DefaultLists(settings, layout.topics, executor)

    @property
    def has_work(self) -> bool:
        return any(upkeep.has_work for upkeep in self._all())

    def recheck(self, users: Sequence[str]) -> None:
        for upkeep in self.published.values():
            upkeep.recheck(users)

    def note_overdue(self, task: PartitionTask, users: list[str]) -> None:
        """New lists for these users will be late, so the old ones are held to `max_repeats`."""
        self.published[DEFAULT_SURFACE].note_overdue(task, users)
        for name, upkeep in self.published.items():
            if self._settings.all_surfaces[name].max_repeats:
                upkeep.recheck(users)

    def note_commit(self, task: PartitionTask, commit: Commit, running: asyncio.Task[None]) -> None:
        for upkeep in self.published.values():
            upkeep.note_commit(task, commit, running)

    async def step(
        self, tasks: Mapping[int, PartitionTask], assigned: Collection[int], *, can_rank: bool
    ) -> None:
        if 0 not in tasks:
            await self._default_lists.stop()
        else:
            await self._default_lists.step(tasks[0], self._serving.arms() if can_rank else None)
        for name, upkeep in self.published.items():
            # A user who is queued gets a list on every surface, so one of them says who is due.
            await upkeep.step(tasks, assigned, refreshes=name == DEFAULT_SURFACE)
        for name in self._retired.keys() | {n for task in tasks.values() for n in task.retired}:
            if await self._withdraw(name, tasks, assigned):
                for task in tasks.values():
                    task.note_withdrawn(name)

    async def disconnect(self) -> None:
        upkeeps, self._retired = self._all(), {}
        await finish_all([self._default_lists.stop(), *(one.disconnect() for one in upkeeps)])

    def _all(self) -> list[Upkeep]:
        return [*self.published.values(), *self._retired.values()]

    async def _withdraw(
        self, name: str, tasks: Mapping[int, PartitionTask], assigned: Collection[int]
    ) -> bool:
        """Go on with that, and return whether it is done."""
        topic = self._topics.scores_of(name)
        if name not in self._retired:
            if not await asyncio.to_thread(can_mend, self._settings, topic):
                _log.warning(
                    "The surface %s is no longer published, and this login cannot reach %s to "
                    "withdraw its lists. Delete that topic if it still exists.",
                    *(name, topic),
                )
                return True
            self._retired[name] = self._make(name)
        upkeep = self._retired[name]
        await upkeep.step(tasks, assigned, refreshes=False)
        if is_done := tasks.keys() >= set(assigned) and upkeep.is_empty:
            await self._retired.pop(name).disconnect()
            _log.info("The surface %s is no longer published, and its lists are withdrawn.", name)
        return is_done
