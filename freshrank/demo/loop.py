"""The closed loop of `freshrank demo`: simulated users react to the lists that they are served."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import msgspec

from freshrank.config import Duration, Settings
from freshrank.demo.simulation import Activity, Feed
from freshrank.learner import Learner
from freshrank.messages import Feedback, ItemUpdate, Ranking, UserUpdate
from freshrank.runtime.metrics import Metrics
from freshrank.schema.calls import EventCalls

WINDOW_MS = 1000
REACTION_MS = 400
ROUND_MS = 600  # longer than a visit and its reactions, so that every topic stays in time order


class Service(Protocol):
    """freshrank, as the simulated feed sees it."""

    @property
    def lists(self) -> dict[str, Ranking]:
        """A copy of each user's published list."""

    def now_ms(self) -> int: ...

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None: ...

    def deliver(self, activity: Activity, until_ms: int) -> None:
        """Hand over the events, and let time pass."""

    def list_as_of(self, user: str, ts: int) -> Ranking:
        """The first list that reflects the user's event at `ts`."""


class Rates(NamedTuple):
    """What the users were shown in some rounds, and how they reacted."""

    shown: int
    clicks: int
    dislikes: int


class DislikeStory(NamedTuple):
    """One user's list before and after they disliked an item on it."""

    item: str
    before: Ranking
    after: Ranking


def play(feed: Feed, service: Service, rounds: int, visitors: int) -> Iterator[Rates]:
    service.describe(feed.catalogue(), feed.profiles())
    for _ in range(rounds):
        now = service.now_ms()
        lists = {
            user: [scored.item for scored in ranking.items]
            for user, ranking in service.lists.items()
        }
        activity = feed.round(now, lists, visitors)
        service.describe(activity.items, [])
        service.deliver(activity, now + ROUND_MS)
        shown = sum(len(impression.items or ()) for impression in activity.impressions)
        yield Rates(shown, len(activity.clicks), len(activity.dislikes))


def dislike_top_item(service: Service) -> DislikeStory:
    """The user with the freshest list dislikes the first item on it."""
    before = max(service.lists.values(), key=lambda ranking: (ranking.as_of, ranking.user))
    now, item = service.now_ms(), before.items[0].item
    service.deliver(Activity([], [], [], [Feedback(before.user, item, ts=now)]), now + 1)
    return DislikeStory(item, before, service.list_as_of(before.user, now))


def describe(target: EventCalls, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
    for item in items:
        if item.removed:
            target.remove_item(item.item)
        else:
            target.item(item.item, item.attributes or {})
    for user in users:
        target.user(user.user, user.attributes or {})


def send(target: EventCalls, activity: Activity, id_prefix: str = "") -> None:
    for shown in activity.impressions:
        target.show(msgspec.structs.replace(shown, id=shown.id and f"{id_prefix}{shown.id}"))
    for react, feedback in ((target.click, activity.clicks), (target.dislike, activity.dislikes)):
        for one in feedback:
            named = one.impression and f"{id_prefix}{one.impression}"
            react(one.user, one.item, impression=named, ts=int(one.ts or 0))


class InProcess:
    """A `Learner` on a simulated clock."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.engine = learner, learner.shell
        self.metrics = Metrics(self.engine.store.folder)
        self.metrics.served_version.set_function(lambda: self.engine.trainer.bundle.version)
        self._now_ms = 1_767_225_600_000

    @property
    def lists(self) -> dict[str, Ranking]:
        return self.engine.lists.kept(self.engine.clock)

    def now_ms(self) -> int:
        return self._now_ms

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        describe(self.learner, items, users)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        self._now_ms = until_ms
        # Until the first labels are in, the time goes to loading kernels, so it is not measured.
        started_ms = [1000 * time.time()] if self.engine.trainer.tally.learned.events else []
        send(self.learner, activity)
        self.learner.advance(until_ms - 1)
        self.metrics.window_to_weights.stop(started_ms)
        self.metrics.feedback_to_list.stop(started_ms)
        self.metrics.record(msgspec.structs.replace(self.learner.status(), simulated=True))

    def list_as_of(self, user: str, ts: int) -> Ranking:
        return self.lists[user]


@contextmanager
def in_process(settings: Settings) -> Iterator[InProcess]:
    with Learner(settings, window=Duration(WINDOW_MS)) as learner:
        yield InProcess(learner)
