"""Learning a whole log in the embedded shell, which predicts each shown item before learning it."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from freshrank.core.fit.meter import Meter
from freshrank.core.serving.objective import score_of
from freshrank.embedded.figures import Figures, MeanQuality, measure_means
from freshrank.embedded.shell import Embedded
from freshrank.embedded.slate_quality import Slates
from freshrank.embedded.slate_scoring import SlateScorer
from freshrank.errors import FreshrankError
from freshrank.inputs.doubts import misread, unmet
from freshrank.inputs.files import Log, removed_from
from freshrank.inputs.files.batches import batches, profiles
from freshrank.inputs.files.spill import zeros
from freshrank.kernels.columns import Array, concat
from freshrank.kernels.quality import Quality, measure
from freshrank.messages import Attributes, ItemUpdate, UserUpdate
from freshrank.models.base import Scores
from freshrank.schema.events import IMPRESSION, NEVER, NO_EVENTS, kind_and_key
from freshrank.schema.examples import Examples
from freshrank.schema.heads import BUILT_IN, Heads


class Observer(Protocol):
    """Someone who is given the examples that the shell's own trainer is given."""

    def begin(self, shell: Embedded) -> None:
        """The shell has its attributes and any earlier state, and no event of the log. Its
        trainer's `teach` is a `SlateScorer`."""

    def observe(self, examples: Examples, rows: Array) -> None:
        """`rows` has the log's row for each impression that these examples show."""


def learn_log(
    shell: Embedded,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    observer: Observer | None = None,
) -> Figures:
    """What was sent before is applied first, and every window is closed at the end.

    The log must have passed `check_continues`.
    """
    shell.advance()
    shell.listings.update_all(items)
    for item in removed_from(items):
        shell.listings.update(ItemUpdate(item, removed=True))
    for events in profiles(users, shell.settings.declared):
        shell.apply(events, shell.clock)
    plain, scorer = shell.trainer.teach, SlateScorer(len(shell.settings.heads))
    shell.trainer.teach = scorer
    try:
        if observer:
            observer.begin(shell)
        return _learn(shell, log, items, users, on_rows, observer, scorer)
    finally:
        shell.trainer.teach = plain


def _learn(
    shell: Embedded,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None],
    observer: Observer | None,
    scorer: SlateScorer,
) -> Figures:
    settings, progress = shell.settings, shell.partition.progress
    heads, arms = settings.heads, shell.trainer.arms
    results = _Results(log, heads, progress.next_serial)
    meter, telling, most_unjoined = Meter(progress), NO_EVENTS, -1.0
    # A flat log's rows need ids that no other log's have. Serials never repeat.
    changes = deque(log.listing.later)
    for events, own_rows in batches(log, settings.feedback_delay, progress.next_serial):
        if changed := _change_attributes(shell, changes, events.rows["ts"][0]):
            own = concat(list(profiles(changed, settings.declared)))
            own.rows["ts"] = events.rows["ts"][0]
            events, own_rows = concat([own, events]), np.pad(own_rows, (len(changed), 0))
        events.rows["at"] = events.rows["ts"].clip(min=progress.clock)
        first_serial = progress.next_serial
        examples = shell.join(events, int(events.rows["at"][-1]))
        if (unjoined := meter.note(events, examples, shell.catalogue)) > most_unjoined:
            telling, most_unjoined = events, unjoined
        predictions = shell.learn(examples)
        shell.lists.withdraw(events.user_names)
        shell.note_time(min(progress.clock, log.span[1]))
        predicted = predictions.serial - first_serial
        rows, user, ts = (x[predicted] for x in (own_rows, events.rows["user"], events.rows["ts"]))
        if scorer.model is arms.models[arms.lead]:  # unless a promoted ranker has just failed
            results.slates.add(rows, user, ts, scorer.ranked)
        results.scores.predicted[rows] = predictions.scores.predicted
        results.scores.score[rows] = score_of(predictions.scores, settings.objective, heads)
        shown = results.note_events(events.rows, own_rows, first_serial)
        results.note_labels(examples)
        if observer:
            observer.observe(examples, rows)
        on_rows(shown)
    closing = shell.join(NO_EVENTS, progress.clock, quiet_ms=NEVER)
    meter.note(NO_EVENTS, closing, shell.catalogue)
    shell.learn(closing)
    for events in profiles(_change_attributes(shell, changes, NEVER), settings.declared):
        shell.apply(events, shell.clock)
    shell.drain()
    results.note_labels(closing)
    if log.span[0] == log.span[1]:
        shell.last_logs.append(log.digest)

    tally = shell.trainer.tally
    click, dislike, *others = map(results.quality, range(len(heads)))
    assert isinstance(click, Quality) and isinstance(dislike, Quality)
    return Figures(
        rows=log.counts.shown,
        click=click,
        dislike=dislike,
        feedback={head.name: own for head, own in zip(heads[len(BUILT_IN) :], others, strict=True)},
        learned=copy.deepcopy(tally.learned),
        skipped=progress.skipped | tally.skipped,
        misfits=[*misread(log, items, users), *unmet(meter.fit, log.name, items, users, telling)],
        **meter.fit.shares(),
        heads=heads,
        scores=results.scores,
        labels=results.labels,
    )


def _change_attributes(
    shell: Embedded, changes: deque[tuple[int, ItemUpdate | UserUpdate]], until_ms: int
) -> dict[str, Attributes]:
    """Apply the items' changes that are due, and return the users'."""
    users = {}
    while changes and changes[0][0] <= until_ms:
        if isinstance(update := changes.popleft()[1], ItemUpdate):
            shell.listings.update(update)
        else:
            users[str(update.user)] = update.attributes or {}
    return users


def check_continues(shell: Embedded, log: Log) -> None:
    """Refuse a log that the model has seen, or whose future it has."""
    is_earlier = log.span[0] < max(shell.last_row_ms, shell.inbox.newest_ms)
    if is_earlier or (shell.last_logs and log.digest in shell.last_logs):
        raise FreshrankError(
            "the model has already learned this log or later events, which would leak into the "
            "predictions; give a later log, or start from nothing with another --state or Learner"
        )


class _Results:
    """All that is kept for each shown item. A flat log's labels are its own, whatever the window
    and the horizon let through; an event log's are what the join makes of its feedback."""

    def __init__(self, log: Log, heads: Heads, first_serial: int) -> None:
        size, shape = log.counts.shown, (len(heads), log.counts.shown)
        predicted = zeros(len(heads) * size, np.float64).reshape(shape).T
        self.scores = Scores(predicted, zeros(size, np.float64))
        predicted[:] = self.scores.score[:] = np.nan
        self.labels = zeros(len(heads) * size, np.float32).reshape(shape).T
        self.slates = Slates(size, len(heads))
        self._heads = heads
        self._first_serial = first_serial
        self._rows = None if log.is_flat else zeros(log.size, np.int64)

    def note_events(self, events: Array, rows: Array, first_serial: int) -> int:
        """Return how many of them are shown items."""
        kinds = events["kind"].copy()
        if self._rows is None:
            for column, head in enumerate(self._heads):
                kind, key = kind_and_key(head)
                own = np.flatnonzero((kinds == kind) & (events["head"] == key))
                self.labels[:, column][rows[own]] = events["value"][own] if head.numeric else 1
        else:
            start = first_serial - self._first_serial
            self._rows[start : start + len(rows)] = rows
        return int(np.count_nonzero(kinds == IMPRESSION))

    def note_labels(self, examples: Examples) -> None:
        if self._rows is not None:
            serials, heads, changes = examples.label_changes(self._heads)
            index = serials - self._first_serial
            own = index >= 0  # the others are of impressions from before this log
            cells = self._rows[index[own]], heads[own]
            np.add.at(self.labels, cells, changes[own])
            self.labels[cells] = self.labels[cells].clip(0)  # an undone sum may round below 0

    def quality(self, head: int) -> Quality | MeanQuality:
        predicted = self.scores.predicted[:, head]
        resent = np.isnan(predicted)
        rows = ~resent if resent.any() else slice(None)
        if self._heads[head].numeric:
            return measure_means(self.labels[rows, head], predicted[rows])
        quality = measure(self.labels[rows, head] > 0, predicted[rows])
        return self.slates.complete(quality, head, self.labels[:, head])
