"""The embedded shell: the whole core in one process, with no broker. `Learner` is its face."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Self

from freshrank.config import Settings
from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.config.saving import to_save
from freshrank.core.fit.findings import Fit
from freshrank.core.fit.lookalikes import SAMPLE
from freshrank.core.fit.meter import LiveMeter, RecentValues
from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.list_request import DEFAULT, ListRequest
from freshrank.core.training import checkpoint
from freshrank.core.training.trainer import Predictions, Trainer
from freshrank.embedded import earlier_models
from freshrank.embedded.inbox import BATCH_EVENTS, Inbox, as_events
from freshrank.embedded.listings import Listings
from freshrank.embedded.lists import PublishedLists, Serving
from freshrank.embedded.saved_state import Generation, Saved, next_generation
from freshrank.messages import ItemUpdate, Ranking, UserUpdate
from freshrank.runtime.status import Status
from freshrank.schema.events import BEGINNING, NEVER, NO_EVENTS, PROFILE, Events
from freshrank.schema.examples import Examples
from freshrank.schema.queries import Answer, FindSimilar, Question, Ranked
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.store import Store
from freshrank.state.users.sequences import ServingFeatures

_USERS_AT_ONCE = 4096
_log = logging.getLogger(__name__)


class Embedded:
    """The embedded shell: one partition, the trainer and the lists, all in step.

    Time moves only when the caller says so. `folder` is scratch space, for the users who do not
    fit in memory and for earlier models.
    """

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings.max_catalogue, settings.declared)
        self.listings = Listings(self.catalogue, settings.max_catalogue, lambda: self.clock)
        self.trainer = Trainer(settings, self.catalogue, predicts_all=True)
        self.trainer.decide_split(0)
        self._arms = Arms(self.trainer.bundle, self.catalogue)
        self.inbox = Inbox(settings.heads, settings.declared)
        serving = Serving(self.catalogue, self._arms, self._serving_features, self.rank)
        self.lists = PublishedLists(settings, serving)
        self.last_row_ms = 0  # a log must not begin before this
        self.last_logs: list[str] = []  # the digests of logs that lie wholly in that instant
        self._last_step_ms = BEGINNING
        self._profiles: list[UserUpdate] = []
        self.store = Store(folder)
        self._partition = Partition(self.store, settings)
        self.values = RecentValues(settings.declared)
        self._meter = LiveMeter(self._partition.progress, settings)

    @classmethod
    def restored(cls, settings: Settings, folder: Path, state: Path, saved: Saved) -> Self:
        """As it was when `save` wrote `state`, which is only read."""
        generation = Generation.numbered(state, saved.generation)
        generation.check_users()
        shutil.copytree(generation.users, folder, copy_function=shutil.copyfile)
        folder.chmod(0o700)  # `state` may be read-only
        shell = cls(settings, folder)
        try:
            shell.listings.restore(generation.read_items(), generation.read_listing_times())
            earlier_models.resume(shell.trainer, generation.checkpoint, saved.checksum, folder)
            shell._decide_split()
            if saved.has_lists and saved.settings == to_save(settings):
                shell.lists.restore(generation.read_lists(), shell.clock)
            if saved.waiting:
                unknown = shell.inbox.restore(generation.read_waiting())
                shell.trainer.tally.skip("unknown_kind", unknown)
        except BaseException:
            shell.close()
            raise
        shell.last_row_ms, shell.last_logs = saved.last_row_ms, saved.logs
        shell._last_step_ms = saved.last_step_ms
        shell._meter.fit, shell.values.found = saved.fit, saved.fit.lookalikes
        return shell

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    @property
    def partition(self) -> Partition:
        """The users, with every update of their attributes applied."""
        if self._profiles:
            updates, self._profiles = self._profiles, []
            self.apply(as_events(PROFILE, updates, declared=self.settings.declared), self.clock)
        return self._partition

    @property
    def clock(self) -> int:
        """The stream time, which is BEGINNING until it first moves."""
        return self._partition.progress.clock

    def update_items(self, updates: Iterable[ItemUpdate]) -> None:
        for update in updates:
            self.listings.update(update)
            self.values.add("item", update.item, update.attributes)

    def update_users(self, updates: Iterable[UserUpdate]) -> None:
        """They are joined in batches, before anything can tell."""
        for update in updates:
            self._profiles.append(update)
            self.values.add("user", update.user, update.attributes)
        if len(self._profiles) >= BATCH_EVENTS:
            self.apply(NO_EVENTS, self.clock)

    def advance(self, until_ms: int = BEGINNING) -> None:
        """Apply the inbox and make the lists that it asks for; then let time pass in silence, with
        a stop wherever lists come due."""
        if self.trainer.split.withdraw(self._arms.faults):
            self._decide_split()
        if self.inbox.rows:
            for shown in self.inbox.waiting.impressions[-SAMPLE:]:
                self.values.add("context", (shown.user, shown.ts), shown)
            for events in self.inbox.pop():
                events.rows["at"] = events.rows["ts"].clip(min=self.clock)
                self.apply(events, int(events.rows["at"][-1]))
                self.lists.note(events)
                self.note_time(int(events.rows["ts"][-1]))
            self._publish()
        for stop_ms in self.lists.stops(self.clock, until_ms) if until_ms > self.clock else ():
            self.apply(NO_EVENTS, stop_ms)
            self._wait(stop_ms - self._last_step_ms)
            self.note_time(stop_ms)
            self._publish()

    def drain(self) -> None:
        """Apply the inbox and close every window, as if nothing more were ever to come."""
        self.advance()
        self.apply(NO_EVENTS, self.clock, quiet_ms=NEVER)
        self.trainer.flush()
        self._decide_split()
        self.trainer.bundle.version += 1
        self._note_learned()

    def note_time(self, row_ms: int) -> None:
        if row_ms > self.last_row_ms:
            self.last_row_ms, self.last_logs = row_ms, []

    def apply(self, events: Events, clock: int, quiet_ms: int = 0) -> Predictions:
        """Join and learn events that are in order, and move the clock. It makes no lists."""
        predictions = self.learn(self.join(events, clock, quiet_ms))
        self._wait(quiet_ms)
        return predictions

    def merge_and_apply(self, sources: Iterable[Events], clock: int) -> Predictions:
        """`apply` for events in any order, none of them later than `clock`."""
        sources = list(sources)
        for events in sources:
            events.rows["at"] = events.rows["ts"].clip(min=self.clock)
        return self.apply(in_order(sources), clock)

    def join(self, events: Events, clock: int, quiet_ms: int = 0) -> Examples:
        """A worker's half of `apply`."""
        if self.clock == BEGINNING < clock:
            self.listings.begin(int(events.rows["at"].min(initial=clock)))
        examples = self.partition.advance(events, clock, quiet_ms)
        self._meter.note(events, examples, self.catalogue)
        self.lists.note_profiles(events)
        if self.store.uncommitted:  # the records for which the cache has no room
            self.store.commit()
        return examples

    def learn(self, examples: Examples) -> Predictions:
        """The trainer's half of `apply`."""
        if len(examples.steps):
            self.trainer.bundle.version += 1
            self._last_step_ms = min(int(examples.steps["at"][-1]), self.clock)
        predictions = self.trainer.learn(examples)
        self._decide_split()
        return predictions

    def promote(self, arm: str | None) -> None:
        """Give all users to that arm or, with None, return them to the arms' shares."""
        self.trainer.split.promote(arm)
        self._decide_split()
        self.trainer.bundle.version += 1

    def rank(self, users: Sequence[str], request: ListRequest = DEFAULT) -> list[Ranking]:
        rankings = self._arms.rank(users, self._serving_features(users), request)
        self.partition.served.note(rankings)
        return rankings

    def published(self, user: str, surface: str = DEFAULT_SURFACE) -> Ranking | None:
        clock = self.partition.progress.clock  # with the users' attributes applied
        return self.lists.of(surface, clock).get(user, clock, self.trainer.bundle.version)

    def answer(self, question: Question, *, explain: bool = False) -> Answer:
        if isinstance(question, FindSimilar):
            return self._arms.similar(question, self.clock)
        features = self.partition.serving_features([str(question.user)])
        answer = self._arms.answer(question, features, explain=explain)
        if isinstance(answer, Ranked):
            self.partition.served.note([answer])
        return answer

    def status(self) -> Status:
        trainer, progress = self.trainer, self.partition.progress
        tally, bundle = trainer.tally, trainer.bundle
        items, frequent_items = bundle.count_items()
        return Status.of(
            tally,
            trainer.roster,
            trainer.measuring.figures(tally.experiments),
            self.partition.served.clicks,
            self._fit(),
            at_ms=max(self.clock, 0),
            model=self.settings.model,
            model_version=bundle.version,
            skipped=progress.skipped | tally.skipped,
            open_impressions=len(trainer.open),
            users=progress.users,
            uniform_users=progress.uniform_users,
            items=items,
            frequent_items=frequent_items,
            dropped_updates=bundle.dropped_updates(),
            click_outage=trainer.guard.ongoing,
            lag=self.inbox.rows,
            stalls=trainer.stalls() + trainer.roster.troubles() + self._arms.stalls,
        )

    def save_users(self) -> None:
        """Until this is called, the store lacks what has changed in memory."""
        self.partition.save()
        self.store.commit()
        self.store.flush()

    def save(self, state: Path) -> None:
        """Write a new generation in a folder that the caller has claimed."""
        self.save_users()
        self._arms.drop_pools()  # so that it goes on as one that is restored does
        saved = Saved(
            logs=self.last_logs,
            last_row_ms=self.last_row_ms,
            last_step_ms=self._last_step_ms,
            settings=to_save(self.settings),
            has_lists=True,
            waiting=self.inbox.rows,
            fit=self._fit(),
        )
        with next_generation(state, saved) as new:
            self._copy_users(new.users)
            if (earlier := self.store.folder / earlier_models.FOLDER).exists():
                shutil.copytree(earlier, new.folder / earlier_models.FOLDER)
            new.write(self.listings.saved(), self.lists.saved(self.clock), self.inbox.waiting)
            new.write_listing_times(self.listings.saved_times())
            saved.checksum = checkpoint.save(self.trainer, str(new.checkpoint))

    def _copy_users(self, folder: Path) -> None:
        stored = self.store.committed_items(b"")
        with closing(Store(folder)) as copied:
            while batch := dict(islice(stored, _USERS_AT_ONCE)):
                copied.write(batch)

    def _serving_features(self, users: Sequence[str]) -> ServingFeatures:
        return self.partition.serving_features(users)

    def _fit(self) -> Fit:
        return self._meter.report(self.values.lookalikes(at_once=True))

    def _wait(self, quiet_ms: int) -> None:
        while quiet_ms and self.trainer.wait(quiet_ms):
            self.trainer.bundle.version += 1
            self._decide_split()

    def _decide_split(self) -> None:
        # What was shown up to the clock was shown under the last split.
        for notice in self.trainer.decide_split(max(self.clock + 1, 0)):
            _log.warning("%s", notice)
        self._arms.follow()

    def _note_learned(self) -> None:
        self.lists.note_learned(self.trainer.bundle.version, self.trainer.tally.learned.impressions)

    def _publish(self) -> None:
        self._note_learned()
        self.lists.publish(self.clock, self.trainer.bundle.version)
