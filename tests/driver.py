"""A feed for tests: simulated topics and the real merge, in front of the embedded shell's join.

Times are in seconds. Events wait on their topics until `advance_to`, as they would in Kafka.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from freshrank.config import Settings, load_settings
from freshrank.config.models import DeepOptions, WideOptions
from freshrank.core.joining.merge import Merge
from freshrank.embedded.inbox import as_events
from freshrank.embedded.shell import Embedded
from freshrank.kernels.columns import length
from freshrank.messages import Action, Entry, Feedback, Impression, UserUpdate
from freshrank.schema.decoding import UserEvent
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, NO_EVENTS, PROFILE, Events
from freshrank.schema.examples import NO_VIEW, Examples, Step
from freshrank.schema.features import EXPOSURE, UserFeatures
from freshrank.schema.keys import key_of, keys_of

UNCLICKED, CLICKED, DISLIKED, BOTH = (0, 0), (1, 0), (0, 1), (1, 1)
TOPICS = (IMPRESSION, CLICK, DISLIKE, ACTION)


def small_settings(**flags: Any) -> Settings:
    """Tables small enough to build a model for every test."""
    small = {
        "device": "cpu",
        "max_items": 1024,
        "wide": WideOptions(rows=1 << 15),
        "deep": DeepOptions(minibatch=32, embedding_rows=1 << 10, counter_rows=1 << 15),
    }
    return load_settings(**small | flags)


def ms(seconds: float) -> int:
    return round(1000 * seconds)


class View(NamedTuple):
    """One row of `UserFeatures`, with names for keys. Sequences have the newest first."""

    user: str
    clicks: list[str]
    dislikes: list[str]
    unclicks: list[str]
    ages_s: list[list[float]]
    facts: Any
    context: list[int]
    profile: list[int]


class Told(NamedTuple):
    """One step, as the trainer is told it."""

    kind: Step
    at: int
    serial: int
    user: str
    item: str
    position: int
    labels: tuple[int, int]
    view: View | None
    exposure: tuple[int, float, float]
    features: list[int]


class Feed:
    def __init__(self, folder: Path, **settings: Any) -> None:
        self.settings = small_settings(**{"model": "ftrl", "learned_retrieval": False} | settings)
        self.examples: list[Examples] = []
        self._folder = folder
        self._names: dict[int, str] = {}
        self._topics: dict[int, list[UserEvent]] = {kind: [] for kind in TOPICS}
        self._committed = dict.fromkeys(TOPICS, 0)
        self._uncommitted: list[Examples] = []
        self._wall_s = 0.0
        self._start()

    def show(self, user: str, *items: Entry, at: float, **fields: Any) -> None:
        self._know(user, *map(str, items))
        self._topics[IMPRESSION].append(Impression(user, list(items), ts=ms(at), **fields))

    def click(self, user: str, item: str, *, at: float, **fields: Any) -> None:
        self._know(user, item)
        self._topics[CLICK].append(Feedback(user, item, ms(at), **fields))

    def dislike(self, user: str, item: str, *, at: float, **fields: Any) -> None:
        self._know(user, item)
        self._topics[DISLIKE].append(Feedback(user, item, ms(at), **fields))

    def act(self, user: str, item: str, type: str, *, at: float, **fields: Any) -> None:
        self._know(user, item)
        self._topics[ACTION].append(Action(type, user, item, ts=ms(at), **fields))

    def describe(self, user: str, **attributes: Any) -> None:
        self._know(user)
        self.apply(as_events(PROFILE, [UserUpdate(user, attributes)]), self.merge.clock)

    def fetch(self) -> None:
        """Read every topic to its end."""
        for kind, messages in self._topics.items():
            events = as_events(kind, messages[self._read[kind] :], self.settings.heads)
            events.rows["offset"] += self._read[kind]
            self._read[kind] = len(messages)
            self.merge.add(kind, events, at_end=True, now=self._wall_s)

    def wait(self, seconds: float, *, commit: bool = True) -> None:
        """Let the topics settle, and then that much wall time pass with nothing new."""
        self.fetch()
        self._wall_s += self.settings.settle.seconds + seconds
        self.fetch()
        events = self.merge.release()
        quiet_ms = self.merge.quiet_ms() if seconds else 0
        self.apply(events, self.merge.clock, quiet_ms or 0, commit=commit)

    def advance_to(self, seconds: float, *, commit: bool = True) -> None:
        """Take in all that was sent, then move the clock as other users' events would."""
        self.wait(0, commit=commit)
        self.merge.clock = max(self.merge.clock, ms(seconds))
        self.apply(NO_EVENTS, self.merge.clock, commit=commit)

    def drain(self) -> None:
        self.wait(self.settings.horizon.seconds)

    def apply(self, events: Events, clock: int, quiet_ms: int = 0, *, commit: bool = True) -> None:
        """Hand events that are already in order straight to the partition."""
        self._know(*events.user_names, *events.item_names)
        self._uncommitted.append(self.shell.join(events, clock, quiet_ms))
        if commit:
            self.shell.save_users()
            self.examples += self._uncommitted
            self._uncommitted = []
            for kind, read in self._read.items():
                waiting = self.merge.first_waiting_offset(kind)
                self._committed[kind] = read if waiting is None else waiting

    def crash_and_restore(self) -> None:
        """Lose all that was not committed, and read the topics again from the last commit."""
        self.close()
        self._uncommitted = []
        self._start()

    def close(self) -> None:
        self.shell.close()

    def steps(self, *kinds: Step) -> list[Told]:
        return [step for step in self._told() if not kinds or step.kind in kinds]

    def labels(self) -> list[tuple[str, str, tuple[int, int]]]:
        """Each closed window, in order."""
        return [(s.user, s.item, s.labels) for s in self.steps(Step.CLOSED, Step.CLOSED_EARLY)]

    def corrections(self) -> list[tuple[str, str, tuple[int, int]]]:
        return [(s.user, s.item, s.labels) for s in self.steps(Step.CORRECTED)]

    def skipped(self) -> Counter[str]:
        return +Counter(self.partition.progress.skipped)

    def as_shown(self, item: str) -> View:
        """The user's side of the item's last impression."""
        return [step.view for step in self.steps(Step.SHOWN) if step.item == item][-1]

    def now(self, user: str, at: float | None = None) -> View:
        """The user as the scorer sees them, events that wait in the merge included."""
        return self._view(self._serving_features(user, at).views, 0)

    def excluded(self, user: str) -> set[str]:
        """The items that they have disliked or clicked."""
        disliked = self._serving_features(user).excluded.row(0).tolist()
        clicked = {item for item, (*_, since_s) in self.seen(user).items() if since_s >= 0}
        return {self._names[key] for key in disliked} | clicked

    def seen(self, user: str, at: float | None = None) -> dict[str, tuple[int, float, float]]:
        """Each item's showings, and the seconds since the last one and since its last click."""
        seen = self._serving_features(user, at).seen.row(0).tolist()
        return {self._names[key]: tuple(exposure) for key, *exposure in seen}

    def _serving_features(self, user: str, at: float | None = None) -> Any:
        self._know(user)
        waiting = self.merge.waiting_from(keys_of([user]))
        return self.partition.serving_features([user], waiting, None if at is None else ms(at))

    def _start(self) -> None:
        settings = self.settings
        self.shell = Embedded(settings, self._folder)
        self.store, self.partition = self.shell.store, self.shell.partition
        self.merge = Merge(TOPICS, self.shell.clock, settings.horizon, settings.settle.seconds)
        self._read = dict(self._committed)

    def _know(self, *names: str) -> None:
        self._names.update((key_of(name), name) for name in set(names))

    def _told(self) -> Iterator[Told]:
        owners: dict[int, str] = {}
        for examples in self.examples:
            views = [self._view(examples.views, row) for row in range(length(examples.views))]
            fields = ["at", "serial", "item", "view_row", "position", "kind", "labels"]
            own = examples.steps[[*fields, "features_row", *EXPOSURE.names]].tolist()
            for at, serial, item, row, position, kind, labels, features_row, *exposure in own:
                view = None if row == NO_VIEW else views[row]
                user = owners.setdefault(serial, view.user) if view else owners[serial]
                named, labels = self._names[item], tuple(labels.tolist())
                shown_with = tuple(exposure), examples.features.row(features_row).tolist()
                yield Told(Step(kind), at, serial, user, named, position, labels, view, *shown_with)

    def _view(self, views: UserFeatures, row: int) -> View:
        sequences = [[self._names[k] for k in keys if k] for keys in views.history[row].tolist()]
        ages = [a[: len(s)] for a, s in zip(views.ages_s[row].tolist(), sequences, strict=True)]
        facts = views.facts[row]
        context, profile = views.context.row(row).tolist(), views.profile.row(row).tolist()
        return View(self._names[int(facts["user"])], *sequences, ages, facts, context, profile)


@pytest.fixture
def new_feed(tmp_path: Path) -> Iterator[Callable[..., Feed]]:
    feeds: list[Feed] = []

    def start(**settings: Any) -> Feed:
        feeds.append(Feed(tmp_path / f"feed-{len(feeds)}", **settings))
        return feeds[-1]

    yield start
    for started in feeds:
        started.close()


@pytest.fixture
def feed(new_feed: Callable[..., Feed]) -> Feed:
    """With a window of a minute and a horizon of an hour."""
    return new_feed(window="60s", horizon="1h", settle="2s")
