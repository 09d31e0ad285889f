"""The closed loop of `freshrank demo`: simulated users react to the lists that they are served."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol

from freshrank.config import Duration, Settings
from freshrank.demo.simulation import Activity, Feed
from freshrank.embedded.shell import Embedded, as_events
from freshrank.messages import Feedback, ItemUpdate, Ranking, UserUpdate
from freshrank.runtime.metrics import Metrics
from freshrank.runtime.overview import Overview
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION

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

    def __init__(self, engine: Embedded, metrics: Metrics) -> None:
        self.lists: dict[str, Ranking] = {}
        self.engine = engine
        self.metrics = metrics
        metrics.served_version.set_function(lambda: engine.trainer.bundle.version)
        self._now_ms = 1_767_225_600_000

    def now_ms(self) -> int:
        return self._now_ms

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        self.engine.update_items(items)
        if users:
            self.engine.update_users(users)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        self._now_ms = until_ms
        # Until the first labels are in, the time goes to loading kernels, so it is not measured.
        started_ms = [1000 * time.time()] if self.engine.trainer.tally.learned.events else []
        sources = [
            as_events(IMPRESSION, activity.impressions),
            as_events(CLICK, activity.clicks),
            as_events(DISLIKE, activity.dislikes),
        ]
        self.engine.merge_and_apply(sources, until_ms - 1)
        self.metrics.window_to_weights.stop(started_ms)
        # The same users as a worker would score.
        users = {str(feedback.user) for feedback in [*activity.clicks, *activity.dislikes]}
        users |= {str(shown.user) for shown in activity.impressions} - self.lists.keys()
        self.lists |= {ranking.user: ranking for ranking in self.engine.rank(sorted(users))}
        self.metrics.feedback_to_list.stop(started_ms)
        self.metrics.record(self._overview())

    def list_as_of(self, user: str, ts: int) -> Ranking:
        return self.lists[user]

    def _overview(self) -> Overview:
        trainer, progress = self.engine.trainer, self.engine.partition.progress
        tally, bundle = trainer.tally, trainer.bundle
        items, frequent_items = bundle.count_items()
        return Overview(
            at_ms=self._now_ms,
            model=self.engine.settings.model,
            model_version=bundle.version,
            learned=copy.copy(tally.learned),
            skipped=progress.skipped | tally.skipped,
            open_impressions=len(trainer.open),
            log_loss=tally.live_log_loss(),
            relative_log_loss=tally.relative_log_loss(),
            calibration=tally.calibration(),
            users=progress.users,
            uniform_users=progress.uniform_users,
            items=items,
            frequent_items=frequent_items,
            dropped_updates=bundle.dropped_updates(),
            click_outage=trainer.guard.ongoing,
            click_fall=tally.click_fall,
            label_wait_ms=tally.label_wait_ms,
            simulated=True,
        )


@contextmanager
def in_process(settings: Settings) -> Iterator[InProcess]:
    quick = settings.model_copy(update={"window": Duration(WINDOW_MS)})
    with TemporaryDirectory(prefix="freshrank-") as folder, Embedded(quick, Path(folder)) as engine:
        yield InProcess(engine, Metrics(Path(folder)))
