"""The embedded shell: the whole core in one process, with no broker."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from freshrank.config import Settings
from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.request_handler import RequestHandler
from freshrank.core.serving.scorer import Scorer
from freshrank.core.training.trainer import Predictions, Trainer
from freshrank.messages import ItemUpdate, Ranking, UserUpdate
from freshrank.schema.decoding import UserEvent, to_events
from freshrank.schema.events import NEVER, NO_EVENTS, PROFILE, Events
from freshrank.schema.examples import Examples
from freshrank.schema.queries import Answer, Question
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.store import Store


class Embedded:
    """One partition and the trainer, in step. Time moves only when the caller says so."""

    def __init__(
        self, settings: Settings, folder: Path, catalogue: Catalogue | None = None
    ) -> None:
        self.settings = settings
        self.catalogue = catalogue or Catalogue(settings.max_catalogue)
        self.trainer = Trainer(settings, self.catalogue)
        self._scorer = Scorer(settings, self.trainer.bundle, self.catalogue)
        self._answers = RequestHandler(self.trainer.bundle, self.catalogue, self._scorer)
        self._store = Store(folder)
        self.partition = Partition(self._store, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def update_items(self, updates: Iterable[ItemUpdate]) -> None:
        for update in updates:
            self.catalogue.update(update)

    def update_users(self, updates: Iterable[UserUpdate]) -> None:
        self.apply(as_events(PROFILE, updates), self.partition.progress.clock)

    def apply(self, events: Events, clock: int, quiet_ms: int = 0) -> Predictions:
        """Join and learn events that are in order, and move the clock."""
        predictions = self.learn(self.join(events, clock, quiet_ms))
        while quiet_ms and self.trainer.wait(quiet_ms):
            pass
        return predictions

    def join(self, events: Events, clock: int, quiet_ms: int = 0) -> Examples:
        examples = self.partition.advance(events, clock, quiet_ms)
        if self._store.uncommitted:  # the records for which the cache has no room
            self._store.commit()
        return examples

    def save_users(self) -> None:
        """Until this is called, the folder is only scratch space."""
        self.partition.save()
        self._store.commit()
        self._store.flush()

    def learn(self, examples: Examples) -> Predictions:
        self.trainer.bundle.version += 1
        return self.trainer.learn(examples)

    def merge_and_apply(self, sources: Iterable[Events], clock: int) -> Predictions:
        """Apply events in any order, none of them later than `clock`."""
        sources = list(sources)
        for events in sources:
            events.rows["at"] = events.rows["ts"].clip(min=self.partition.progress.clock)
        return self.apply(in_order(sources), clock)

    def drain(self) -> None:
        """Close every window, as if nothing more were ever to come."""
        self.apply(NO_EVENTS, self.partition.progress.clock, quiet_ms=NEVER)
        self.trainer.flush()

    def rank(self, users: Sequence[str]) -> list[Ranking]:
        return self._scorer.rank(users, self.partition.present(users))

    def answer(self, question: Question, *, explain: bool = False) -> Answer:
        standing = self.partition.present([str(question.user)])
        return self._answers.answer(question, standing, explain=explain)


def as_events(kind: int, messages: Iterable[UserEvent]) -> Events:
    listed = list(messages)
    return to_events(kind, listed, range(len(listed)), [NEVER >> 1] * len(listed))
