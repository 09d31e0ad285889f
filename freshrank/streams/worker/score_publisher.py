"""Chooses whose lists a worker makes next, and publishes them outside any transaction."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from freshrank.config import Settings
from freshrank.core.serving.arm_scorers import ArmFailedError
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.queue import (
    FEEDBACK,
    IMPRESSIONS,
    RateLimiter,
    RoundBudget,
    ScoringQueue,
    choose,
)
from freshrank.core.serving.scorer import Scorer
from freshrank.kernels.columns import concat
from freshrank.messages import Ranking
from freshrank.runtime.executor import SerialExecutor
from freshrank.runtime.metrics import Clock
from freshrank.state.users.sequences import ServingFeatures
from freshrank.streams.kafka.waiting import cancel, finish_all
from freshrank.streams.worker.list_topics import ListTopics
from freshrank.streams.worker.partition_task import PartitionTask

# New feedback waits for the round in progress, and a request for the job in progress.
_LISTS_IN_A_ROUND = 64
_USERS_IN_A_JOB = 36  # so a full round, with its kept places, pays the fixed cost of only two
_MENDED_IN_A_ROUND = 1000
_KEPT_EVERY_S = 0.1  # while feedback waits in every round
_QUIET_AFTER_S = 2.0  # without live feedback
_BEHIND_AFTER_S = 1.0  # a briefer lag is no backlog, and must not bring a backlog's long rounds
_PASS_OVER_EVERY_S, _PASSED_OVER_AT_ONCE = 1.0, 2000  # for each partition

_Chosen = list[tuple[PartitionTask, str]]
_Made = dict[str, list[Ranking]]  # by surface, a list for each who was chosen
_Run = Callable[[Callable[[], Any]], Awaitable[Any]]


class ScorePublisher:
    """Makes and publishes a round of lists at a time, for the users who wait in the queues.

    Each gets a list of every published surface, so with more of those a round has fewer users.
    A round's lists are sent beside the next fetch. Their users stay in the queues until they have
    landed, and afterwards too if an event of theirs has been read meanwhile.
    """

    def __init__(
        self,
        settings: Settings,
        list_topics: ListTopics,
        executor: SerialExecutor,
        freshness: Clock,
    ) -> None:
        self._list_topics = list_topics
        self._each = len(list_topics.published)  # lists for one user
        self._executor = executor
        self._freshness = freshness
        self._users_when_behind = max(settings.lists_when_behind // self._each, 1)
        self._limiter = RateLimiter(self._users_when_behind)
        self._served_at: dict[int, float] = {}
        self._passed_over_at: dict[int, float] = {}
        self._quiet_from, self._behind_from = 0.0, math.inf
        self._keep_after = 0.0
        self._sending: asyncio.Task[None] | None = None
        self.budget = RoundBudget()

    @property
    def is_idle(self) -> bool:
        """Whether no list is on its way."""
        return self._sending is None

    async def wait(self) -> None:
        """Until the last round's lists have landed, or have failed to."""
        if self._sending and not self._sending.done():
            await asyncio.wait([self._sending])

    async def confirm(self) -> None:
        """The same, but it raises the failure."""
        await self.wait()
        if sending := self._sending:
            self._sending = None
            sending.result()

    async def abandon(self) -> None:
        sending, self._sending = self._sending, None
        await cancel(sending)

    def are_owed(self, tasks: Collection[PartitionTask]) -> bool:
        """Whether a round would have work to do, that need not wait for the rate limit."""
        return not _is_behind(tasks) and any(map(_is_ready, tasks))

    def mend_instead(self, tasks: Collection[PartitionTask]) -> None:
        """For a worker with no ranker: have what users have just disliked, clicked or seen too
        often taken out of their lists. They wait on for new ones."""
        for queue in (task.inputs.queue for task in tasks):
            queue.release_shown(time.monotonic())
            for cause in *FEEDBACK, *IMPRESSIONS:
                if users := queue.first(cause, _MENDED_IN_A_ROUND):
                    self._list_topics.recheck(users)
                    queue.drop(users)
                    for user in users:
                        queue.note_stale(user)

    async def publish_round(self, tasks: Collection[PartitionTask], arms: Arms) -> None:
        now = time.monotonic()
        for task in tasks:
            task.inputs.queue.release_shown(now)
        behind_from = min(self._behind_from, now + _BEHIND_AFTER_S)
        self._behind_from = behind_from if _is_behind(tasks) else math.inf
        make = self._limited_round if now >= self._behind_from else self._live_round
        chosen, made = await make(tasks, arms)
        # A process that was frozen while it ranked may have lost its partitions.
        if chosen and all(task.may_publish for task, _ in chosen):
            self._sending = asyncio.create_task(self._send(chosen, made))

    async def pass_over(self, tasks: Collection[PartitionTask]) -> None:
        """Deal with one partition's users whose impressions have waited too long for a list."""
        now, passed_at = time.monotonic(), self._passed_over_at
        for task in () if _is_behind(tasks) else tasks:
            if now - passed_at.get(task.number, 0) >= _PASS_OVER_EVERY_S:
                passed_at[task.number] = now
                if users := task.inputs.queue.pass_over(now, _PASSED_OVER_AT_ONCE):
                    noting = partial(self._list_topics.note_overdue, task, users)
                    await self._executor.take_briefly(noting)
                    return

    async def _send(self, chosen: _Chosen, made: _Made) -> None:
        await finish_all(
            [one.publish(made[name]) for name, one in self._list_topics.published.items()]
        )
        for (task, _), *lists in zip(chosen, *made.values(), strict=True):
            task.served.note(lists)
        for task, users in _by_task(chosen):
            self._served_at[task.number] = time.monotonic()
            self._freshness.stop(task.inputs.queue.served(users))

    async def _live_round(
        self, tasks: Collection[PartitionTask], arms: Arms
    ) -> tuple[_Chosen, _Made]:
        started = time.monotonic()
        if has_feedback := any(task.inputs.queue.has_feedback for task in tasks):
            self._quiet_from = started + _QUIET_AFTER_S
        room = self.budget.room(is_quiet=started >= self._quiet_from)
        if keeps := not has_feedback or started >= self._keep_after:
            self._keep_after = started + _KEPT_EVERY_S
        most = -(-_LISTS_IN_A_ROUND // self._each)
        chosen = choose(self._queues(tasks), most, min(room, most), keeps=keeps)
        chosen, made = await self._rank(arms, chosen, self._executor.take_briefly)
        self.budget.note_round(len(chosen), time.monotonic() - started)
        return chosen, made

    async def _limited_round(
        self, tasks: Collection[PartitionTask], arms: Arms
    ) -> tuple[_Chosen, _Made]:
        """The lists of a backlog's impressions would be outdated by its later events and by what is
        learned from it, so all but a few wait for its end. A stall has no end in sight."""
        started = time.monotonic()
        room = self._limiter.available(started)
        if room < min(_USERS_IN_A_JOB, self._users_when_behind):
            return [], {}
        is_draining = _is_behind([task for task in tasks if not task.inputs.stall_sentences()])
        chosen = choose(self._queues(tasks), room, 0 if is_draining else room)
        chosen, made = await self._rank(arms, chosen, self._executor.take)
        self._limiter.spend(len(chosen), started, time.monotonic())
        return chosen, made

    def _queues(self, tasks: Collection[PartitionTask]) -> dict[PartitionTask, ScoringQueue]:
        """First that of the task which has gone unserved for longest."""
        ready = sorted(filter(_is_ready, tasks), key=lambda t: self._served_at.get(t.number, 0))
        return {task: task.inputs.queue for task in ready}

    async def _rank(self, arms: Arms, chosen: _Chosen, run: _Run) -> tuple[_Chosen, _Made]:
        """An arm at a time. The users of one that fails stay in their queues, for the control."""
        chosen = sorted(chosen, key=lambda one: one[0].number)  # so that each task is read once
        for task, users in _by_task(chosen):
            task.inputs.queue.begin_round(users)
        served: _Chosen = []
        made: _Made = {name: [] for name in self._list_topics.published}
        for scorer, rows in arms.split.by_user([user for _, user in chosen]):
            with suppress(ArmFailedError):
                for some in _evenly([chosen[row] for row in rows.tolist()], _USERS_IN_A_JOB):
                    for name, rankings in (await self._rank_with(scorer, some, run)).items():
                        made[name] += rankings
                    served += some
        return served, made

    async def _rank_with(self, scorer: Scorer, chosen: _Chosen, run: _Run) -> _Made:
        """In several jobs, so that a request waits for only one of them."""
        users, made = [user for _, user in chosen], {}
        features = await run(partial(_serving_features, chosen))
        for request in map(ListRequest, self._list_topics.published):
            candidates = await run(partial(scorer.gather, features, users, request))
            made[request.surface] = await run(partial(scorer.order, users, candidates, request))
        return made


def _by_task(chosen: _Chosen) -> list[tuple[PartitionTask, list[str]]]:
    return [(task, [user for _, user in run]) for task, run in groupby(chosen, itemgetter(0))]


def _is_behind(tasks: Collection[PartitionTask]) -> bool:
    return any(task.inputs.is_behind for task in tasks)


def _is_ready(task: PartitionTask) -> bool:
    return not task.inputs.queue.is_empty and task.may_publish


def _serving_features(chosen: _Chosen) -> ServingFeatures:
    return concat([task.serving_features(users) for task, users in _by_task(chosen)])


def _evenly(whole: _Chosen, most: int) -> list[_Chosen]:
    """As few runs as can be of at most that many, and all of about one length."""
    runs = -(-len(whole) // most)
    return [whole[len(whole) * i // runs : len(whole) * (i + 1) // runs] for i in range(runs)]
