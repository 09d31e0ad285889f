"""Chooses whose lists a worker makes next, and publishes them outside any transaction."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.queue import Cause, RateLimiter, choose
from freshrank.core.serving.scorer import Scorer
from freshrank.kernels.columns import concat, take
from freshrank.messages import Ranking
from freshrank.runtime.executor import SerialExecutor
from freshrank.runtime.metrics import Clock
from freshrank.state.users.sequences import ServingFeatures
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.scores import ScoresWriter
from freshrank.streams.worker.partition_task import PartitionTask
from freshrank.streams.worker.upkeep import Upkeep


class _Jobs(NamedTuple):
    """The most users in one job of each kind. Ordering costs more for each, and less to begin."""

    retrieved: int
    ordered: int


# New feedback waits for the round in progress, and a request for the job in progress.
_LISTS_IN_A_ROUND = 32
_MENDED_IN_A_ROUND = 1000
_LIVE, _QUIET, _BEHIND = _Jobs(8, 4), _Jobs(16, 4), _Jobs(32, 32)
_QUIET_AFTER_S = 2.0  # without live feedback, after which all rounds are full

_Chosen = list[tuple[PartitionTask, str]]
_Run = Callable[[Callable[[], Any]], Awaitable[Any]]
_Part = TypeVar("_Part")


class ScorePublisher:
    """Makes and publishes a round of lists at a time, for the users who wait in the queues."""

    def __init__(
        self,
        settings: Settings,
        writer: ScoresWriter,
        upkeep: Upkeep,
        executor: SerialExecutor,
        freshness: Clock,
    ) -> None:
        self._settings = settings
        self._writer = writer
        self._upkeep = upkeep
        self._executor = executor
        self._freshness = freshness
        self._limiter = RateLimiter(settings.lists_when_behind)
        self._served_at: dict[int, float] = {}
        self._quiet_from = 0.0

    def are_owed(self, tasks: Collection[PartitionTask]) -> bool:
        """Whether a round would have work to do, that need not wait for the rate limit."""
        return not _is_behind(tasks) and any(map(_is_ready, tasks))

    def mend_instead(self, tasks: Collection[PartitionTask]) -> None:
        """For a worker with no ranker: have what users have just disliked or clicked taken out of
        their lists. They wait on for new ones."""
        for queue in (task.inputs.queue for task in tasks):
            for cause in Cause.DISLIKED, Cause.CLICKED:
                if users := queue.first(cause, _MENDED_IN_A_ROUND):
                    self._upkeep.recheck(users)
                    queue.drop(users)
                    for user in users:
                        queue.note_stale(user)

    async def publish_round(self, tasks: Collection[PartitionTask], scorer: Scorer) -> None:
        if _is_behind(tasks):
            chosen, rankings = await self._limited_round(tasks, scorer)
        else:
            chosen, rankings = await self._live_round(tasks, scorer)
        by_task = _by_task(chosen)
        # A process that was frozen while it ranked may have lost its partitions.
        if not chosen or not all(task.may_publish for task, _ in by_task):
            return
        await self._publish(rankings)
        for (task, _), ranking in zip(chosen, rankings, strict=True):
            task.served.note([ranking])
        for task, users in by_task:
            self._served_at[task.number] = now = time.monotonic()
            self._freshness.stop(task.inputs.queue.served(users, now))

    async def _live_round(
        self, tasks: Collection[PartitionTask], scorer: Scorer
    ) -> tuple[_Chosen, list[Ranking]]:
        if any(task.inputs.queue.has_feedback for task in tasks):
            self._quiet_from = time.monotonic() + _QUIET_AFTER_S
        is_quiet = time.monotonic() >= self._quiet_from
        jobs, filled_to = (_QUIET, _LISTS_IN_A_ROUND) if is_quiet else (_LIVE, _LIVE.retrieved)
        chosen = self._choose(tasks, _LISTS_IN_A_ROUND, filled_to)
        return chosen, await self._rank(scorer, chosen, jobs, self._executor.take_briefly)

    async def _limited_round(
        self, tasks: Collection[PartitionTask], scorer: Scorer
    ) -> tuple[_Chosen, list[Ranking]]:
        started = time.monotonic()
        room = self._limiter.available(started)
        if room < min(_BEHIND.retrieved, self._settings.lists_when_behind):
            return [], []
        chosen = self._choose(tasks, room, room)
        rankings = await self._rank(scorer, chosen, _BEHIND, self._executor.take)
        self._limiter.spend(len(chosen), started, time.monotonic())
        return chosen, rankings

    def _choose(self, tasks: Collection[PartitionTask], most: int, filled_to: int) -> _Chosen:
        """From the task that has gone unserved for longest."""
        ready = sorted(filter(_is_ready, tasks), key=lambda t: self._served_at.get(t.number, 0))
        return choose({task: task.inputs.queue for task in ready}, most, filled_to)

    async def _rank(self, scorer: Scorer, chosen: _Chosen, jobs: _Jobs, run: _Run) -> list[Ranking]:
        """In several jobs, so that a request waits for only one of them."""
        rankings: list[Ranking] = []
        for some in _evenly(chosen, jobs.retrieved):
            features = await run(partial(_serving_features, some))
            candidates = await run(partial(scorer.gather, features, [user for _, user in some]))
            for rows in _evenly(list(range(len(some))), jobs.ordered):
                users, own = [some[row][1] for row in rows], take(candidates, np.array(rows))
                rankings += await run(partial(scorer.order, users, own))
        return rankings

    async def _publish(self, rankings: list[Ranking]) -> None:
        keys = [one.user.encode() for one in rankings]
        numbers = partitions_of(keys, await self._writer.partitions()).tolist()
        by_partition: defaultdict[int, list[Ranking]] = defaultdict(list)
        records: defaultdict[int, list[Outgoing]] = defaultdict(list)
        for number, key, ranking in zip(numbers, keys, rankings, strict=True):
            by_partition[number].append(ranking)
            records[number].append(Outgoing(self._writer.topic, key, msgspec.json.encode(ranking)))
        for number, offsets in (await self._writer.send(records)).items():
            self._upkeep.note_ranked(number, by_partition[number], offsets)


def _by_task(chosen: _Chosen) -> list[tuple[PartitionTask, list[str]]]:
    return [(task, [user for _, user in run]) for task, run in groupby(chosen, itemgetter(0))]


def _is_behind(tasks: Collection[PartitionTask]) -> bool:
    return any(task.inputs.is_behind for task in tasks)


def _is_ready(task: PartitionTask) -> bool:
    return not task.inputs.queue.is_empty and task.may_publish


def _serving_features(chosen: _Chosen) -> ServingFeatures:
    return concat([task.serving_features(users) for task, users in _by_task(chosen)])


def _evenly(whole: list[_Part], most: int) -> list[list[_Part]]:
    """As few runs as can be of at most that many, and all of about one length."""
    runs = -(-len(whole) // most)
    return [whole[len(whole) * i // runs : len(whole) * (i + 1) // runs] for i in range(runs)]
