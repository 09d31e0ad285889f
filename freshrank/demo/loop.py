"""The closed loop: simulated users react to the lists that a policy serves them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from freshrank.config import Duration, Settings
from freshrank.demo.simulation import Activity, Feed, Truth
from freshrank.demo.worlds import WORLDS, World
from freshrank.kernels.columns import Array
from freshrank.learner import Learner
from freshrank.messages import Feedback, ItemUpdate, Ranking, ScoredItem, UserUpdate
from freshrank.runtime.metrics import Metrics
from freshrank.schema.calls import EventCalls

WINDOW_MS = 1000  # in the demo


def demo_world(name: str = "news", visitors: int = 100) -> World:
    """That world at a pace to watch. Fewer users react more, so that a minute teaches enough."""
    keen = replace(WORLDS[name], users=300, visitors=visitors, base=-2.4, hatred=0.5)
    return replace(keen, round_ms=600, reaction_ms=200)


class Policy:
    """A way to choose lists, which hears only a feed's messages.

    This one serves nothing, so its users see random items. Its clock is simulated.
    """

    _now_ms = 1_767_225_600_000

    def now_ms(self) -> int:
        return self._now_ms

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        """Take note of these items and users."""

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        return [() for _ in users]

    def deliver(self, activity: Activity, until_ms: int) -> None:
        """Take the impressions and the feedback, and let time pass."""
        self._now_ms = until_ms


class Oracle(Policy):
    """Knows the true chances, and serves the likeliest clicks."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        feed = self._feed
        return best_of(feed.click_chances(), feed.items, feed.world.slate)


def best_of(chances: Array, items: Sequence[str], count: int) -> list[Sequence[ScoredItem]]:
    """A list for each row of the [users, items] chances of a click."""
    best = np.argpartition(-chances, count - 1)[:, :count]
    tops = zip(np.take_along_axis(chances, best, 1).tolist(), best.tolist(), strict=True)
    return [
        [ScoredItem(items[at], p, p, 0) for p, at in sorted(zip(*top, strict=True), reverse=True)]
        for top in tops
    ]


class Service(Protocol):
    """freshrank as a policy, of which one user's own list can be awaited."""

    def now_ms(self) -> int: ...

    def deliver(self, activity: Activity, until_ms: int) -> None: ...

    def list_as_of(self, user: str, ts: int) -> Ranking:
        """The first list that reflects the user's event at `ts`."""


class Outcome(NamedTuple):
    """Sums over some rounds: what was shown, how users reacted, and the true chances of that."""

    shown: int
    clicks: int
    dislikes: int
    repeats: int
    expected_clicks: float
    expected_dislikes: float
    # In first place, the `p_click` served and the true chance: of first showings, and of repeats.
    new_p_click: float
    new_chance: float
    repeat_p_click: float
    repeat_chance: float

    @staticmethod
    def total(outcomes: Iterable["Outcome"]) -> "Outcome":
        return Outcome(*map(sum, zip(*outcomes, strict=True)))

    def gain(self, random: "Outcome", oracle: "Outcome") -> float:
        """Its clicks, on a scale from 0 for random lists to 1 for the oracle's."""
        low, high = random.expected_clicks, oracle.expected_clicks
        return (self.expected_clicks - low) / (high - low)


class DislikeStory(NamedTuple):
    """One user's list before and after they disliked an item on it."""

    item: str
    before: Ranking
    after: Ranking


def play(feed: Feed, policy: Policy, rounds: int) -> Iterator[Outcome]:
    policy.describe(feed.catalogue(), feed.profiles())
    for _ in range(rounds):
        lists = policy.lists(feed.visitors)
        now = policy.now_ms()
        activity, truth = feed.round(now, [[entry.item for entry in own] for own in lists])
        policy.deliver(activity, now + feed.world.round_ms)
        policy.describe(activity.items, [])
        yield _outcome(lists, activity, truth)


def yardsticks(world: World, seed: int, rounds: int) -> Iterator[tuple[Outcome, Outcome]]:
    """Each round under random lists and under the oracle, for the same visitors and moods."""
    told = Feed(world, seed)
    random, oracle = play(Feed(world, seed), Policy(), rounds), play(told, Oracle(told), rounds)
    return zip(random, oracle, strict=True)


def _outcome(lists: list[Sequence[ScoredItem]], activity: Activity, truth: Truth) -> Outcome:
    firsts = np.zeros((2, 2))
    for page, (served, shown) in enumerate(zip(lists, activity.impressions, strict=True)):
        first = next((one for one in served if shown.items and one.item == shown.items[0]), None)
        if first:
            firsts[int(truth.is_repeat[page, 0])] += first.p_click, truth.click[page, 0]
    counts = truth.click.size, len(activity.clicks), len(activity.dislikes)
    expected = float(truth.click.sum()), float(truth.dislike.sum())
    return Outcome(*counts, int(truth.is_repeat.sum()), *expected, *firsts.ravel().tolist())


def dislike_top_item(service: Service, user: str) -> DislikeStory:
    """A user who has been shown a page dislikes the first item on their list."""
    before = service.list_as_of(user, 0)
    now, item = service.now_ms(), before.items[0].item
    service.deliver(Activity([], [], [], [Feedback(user, item, ts=now)]), now + 1)
    return DislikeStory(item, before, service.list_as_of(user, now))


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
        target.send(
            "impressions", msgspec.structs.replace(shown, id=shown.id and f"{id_prefix}{shown.id}")
        )
    for react, feedback in ((target.click, activity.clicks), (target.dislike, activity.dislikes)):
        for one in feedback:
            named = one.impression and f"{id_prefix}{one.impression}"
            react(one.user, one.item, impression=named, ts=int(one.ts or 0))


class InProcess(Policy):
    """A `Learner` as a policy. It serves the lists that wait on the topics, or those of `serve`."""

    def __init__(
        self, learner: Learner, serve: Callable[[str], Ranking | None] | None = None
    ) -> None:
        self.learner, self.engine = learner, learner.shell
        self._serve = serve or learner.published
        self.metrics = Metrics(self.engine.store.folder)
        self.metrics.served_version.set_function(lambda: self.engine.trainer.bundle.version)

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        if self.learner.clock is None:  # as on Kafka, the first pages come before any list
            return super().lists(users)
        return [ranking.items if ranking else () for ranking in map(self._serve, users)]

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        describe(self.learner, items, users)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        # Only whole rounds are timed, and not the first, whose time goes to loading kernels.
        is_timed = len(activity.impressions) > 1 and self.engine.trainer.tally.learned.events
        started_ms = [1000 * time.time()] if is_timed else []
        super().deliver(activity, until_ms)
        send(self.learner, activity)
        self.learner.advance(until_ms - 1)
        self.metrics.window_to_weights.stop(started_ms)
        self.metrics.feedback_to_list.stop(started_ms)
        self.metrics.record(msgspec.structs.replace(self.learner.status(), simulated=True))

    def list_as_of(self, user: str, ts: int) -> Ranking:
        ranking = self.learner.published(user)
        assert ranking is not None
        return ranking


@contextmanager
def in_process(settings: Settings) -> Iterator[InProcess]:
    with Learner(settings, window=Duration(WINDOW_MS)) as learner:
        yield InProcess(learner)
