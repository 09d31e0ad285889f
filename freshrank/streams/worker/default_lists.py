"""Publishes each surface's list for a user who has none, and each arm's own."""

import asyncio
import logging
import time
from functools import partial
from itertools import product

import msgspec

from freshrank.config import Settings
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.list_request import ListRequest
from freshrank.errors import FreshrankError
from freshrank.messages import Ranking
from freshrank.runtime.executor import SerialExecutor
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.layout import prepare_default_scores
from freshrank.streams.topics.scores import ScoresWriter
from freshrank.streams.worker.partition_task import PartitionTask

_EVERY_S = 2.0
_SURVEY_SESSIONS = 3  # between two looks at whether the topic can be written by now
_log = logging.getLogger(__name__)


class DefaultLists:
    """Keeps `default-scores` fresh, as the owner of partition 0.

    Each list is made anew every few seconds, and so keeps every rule with no mending. It is written
    if its items or its model have changed. All talk with Kafka goes on beside the worker's loop,
    and no failure of it stops anything else: an older deployment's login may lack the rights.
    """

    def __init__(self, settings: Settings, topics: Topics, executor: SerialExecutor) -> None:
        self._settings, self._topics, self._executor = settings, topics, executor
        self._writer = ScoresWriter(settings, topics.default_scores)
        self._talking: asyncio.Task[None] | None = None
        self._is_prepared = False
        self._obstacle = self._news = ""
        self._next_at = 0.0
        self._written: dict[str, object] = {}
        self._retired: set[str] = set()

    async def step(self, task: PartitionTask, arms: Arms | None) -> None:
        """With no `arms`, as when the worker cannot rank, the lists are withdrawn."""
        self._retired |= task.retired
        if self._news:
            task.announce_once(self._news)
            self._news = ""
        is_busy = self._talking and not self._talking.done()
        if is_busy or time.monotonic() < self._next_at or not task.may_publish:
            return
        if self._talking:
            self._talking.result()
        if not self._is_prepared:
            self._talking = asyncio.create_task(self._prepare())
            return
        self._next_at = time.monotonic() + _EVERY_S
        surfaces = self._settings.published_surfaces
        lists: dict[str, Ranking | None] = dict.fromkeys([*self._retired, *surfaces])
        lists |= dict.fromkeys(self._written)  # withdrawn, unless they are made below
        if arms:
            split = await self._executor.take_briefly(lambda: arms.split)
            lists |= dict.fromkeys(
                _key(name, arm) for name in [*self._retired, *surfaces] for arm in split.arms
            )
            for name, arm in product(surfaces, [None, *split.own_defaults]):
                making = partial(arms.default_list, task.worker_ms(), ListRequest(name), arm)
                lists[_key(name, arm)] = await self._executor.take_briefly(making)
        changed = {
            name: own for name, own in lists.items() if _gist(own) != self._written.get(name, ())
        }
        if changed and task.may_publish:
            self._talking = asyncio.create_task(self._write(changed))

    async def stop(self) -> None:
        """Another worker may write the topic from now on."""
        talking, self._talking, self._written = self._talking, None, {}
        await cancel(talking)
        await self._writer.disconnect()

    async def _prepare(self) -> None:
        try:
            obstacle = await asyncio.to_thread(prepare_default_scores, self._settings, self._topics)
        except FreshrankError as trouble:
            await self._give_way(trouble)
            return
        if obstacle:
            wait_s = _SURVEY_SESSIONS * self._settings.session_timeout.seconds
            self._next_at = time.monotonic() + wait_s
        if obstacle and obstacle != self._obstacle:
            self._news = (
                f"Users who have no list get none from {self._topics.default_scores}: {obstacle}. "
                "All else works, and the worker tries again by itself."
            )
        self._is_prepared, self._obstacle = not obstacle, obstacle

    async def _write(self, lists: dict[str, Ranking | None]) -> None:
        values = [msgspec.json.encode(own) if own else None for own in lists.values()]
        try:
            await self._writer.send_keyed(list(lists), values)
        except KAFKA_TROUBLE as trouble:
            await self._give_way(trouble)
        else:
            self._written |= {name: _gist(own) for name, own in lists.items()}

    async def _give_way(self, trouble: Exception) -> None:
        _log.warning("The default lists wait, after trouble with Kafka: %r", trouble)
        self._is_prepared, self._written = False, {}
        self._next_at = time.monotonic() + RETRY_S
        await self._writer.disconnect()


def _key(surface: str, arm: str | None) -> str:
    return f"{surface}/{arm}" if arm else surface


def _gist(ranking: Ranking | None) -> object:
    return ranking and (ranking.model_version, ranking.arm, [one.item for one in ranking.items])
