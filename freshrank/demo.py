"""The closed loop of `freshrank demo`: simulated users react to the lists that they are served."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol

from freshrank.config import Duration, Settings
from freshrank.embedded import Embedded, as_events
from freshrank.events import CLICK, DISLIKE, IMPRESSION
from freshrank.messages import Feedback, ItemUpdate, Ranking, UserUpdate
from freshrank.simulation import Activity, Feed

WINDOW_MS = 1000
REACTION_MS = 400
ROUND_MS = 600  # longer than a visit and its reactions, so that every topic stays in time order


class Service(Protocol):
    """freshrank, as the simulated feed sees it."""

    lists: dict[str, Ranking]

    def now_ms(self) -> int: ...

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None: ...

    def deliver(self, activity: Activity, until_ms: int) -> None:
        """Hand over the events, and let time pass."""

    def list_as_of(self, user: str, ts: int) -> Ranking:
        """The first list that reflects the user's event at `ts`."""


class Rates(NamedTuple):
    shown: int
    clicks: int
    dislikes: int


class DislikeStory(NamedTuple):
    item: str
    before: Ranking
    after: Ranking


def play(feed: Feed, service: Service, rounds: int, visitors: int) -> Iterator[Rates]:
    service.describe(feed.catalogue(), feed.profiles())
    for _ in range(rounds):
        now = service.now_ms()
        lists = {
            user: [scored.item for scored in ranking.items]
            for user, ranking in service.lists.copy().items()
        }
        activity = feed.round(now, lists, visitors)
        service.describe(activity.items, [])
        service.deliver(activity, now + ROUND_MS)
        shown = sum(len(impression.items or ()) for impression in activity.impressions)
        yield Rates(shown, len(activity.clicks), len(activity.dislikes))


def dislike_top_item(service: Service) -> DislikeStory:
    """The user with the freshest list dislikes the first item on it."""
    before = max(service.lists.copy().values(), key=lambda ranking: (ranking.as_of, ranking.user))
    now, item = service.now_ms(), before.items[0].item
    service.deliver(Activity([], [], [], [Feedback(before.user, item, ts=now)]), now + 1)
    return DislikeStory(item, before, service.list_as_of(before.user, now))


class InProcess:
    """The embedded shell on a simulated clock."""

    def __init__(self, engine: Embedded) -> None:
        self.lists: dict[str, Ranking] = {}
        self._engine = engine
        self._now_ms = 1_767_225_600_000

    def now_ms(self) -> int:
        return self._now_ms

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        self._engine.update_items(items)
        if users:
            self._engine.update_users(users)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        self._now_ms = until_ms
        sources = [
            as_events(IMPRESSION, activity.impressions),
            as_events(CLICK, activity.clicks),
            as_events(DISLIKE, activity.dislikes),
        ]
        self._engine.merge_and_apply(sources, until_ms - 1)
        # The same users as a worker would score.
        users = {str(feedback.user) for feedback in [*activity.clicks, *activity.dislikes]}
        users |= {str(shown.user) for shown in activity.impressions} - self.lists.keys()
        self.lists |= {ranking.user: ranking for ranking in self._engine.rank(sorted(users))}

    def list_as_of(self, user: str, ts: int) -> Ranking:
        return self.lists[user]


@contextmanager
def in_process(settings: Settings) -> Iterator[InProcess]:
    quick = settings.model_copy(update={"window": Duration(WINDOW_MS)})
    with TemporaryDirectory(prefix="freshrank-") as folder, Embedded(quick, Path(folder)) as engine:
        yield InProcess(engine)
