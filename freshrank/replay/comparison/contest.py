"""One replay, joined once, in which every contender is given the same examples."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from freshrank.config import Settings
from freshrank.embedded.figures import Figures
from freshrank.embedded.shell import Embedded
from freshrank.embedded.slate_scoring import SlateScorer, first_alike
from freshrank.errors import FreshrankError
from freshrank.inputs.files import Log
from freshrank.kernels.columns import Array, concat
from freshrank.kernels.key_index import numbered
from freshrank.messages import Attributes
from freshrank.replay.comparison.baselines import Predicted
from freshrank.replay.comparison.classes import ItemClasses, user_classes
from freshrank.replay.comparison.contenders import BASELINE, FROZEN, NIGHTLY, RIVALS, rivals
from freshrank.replay.comparison.frozen import Copies, Nightly, Once, Timetable
from freshrank.replay.comparison.logged_scores import logged_scores
from freshrank.replay.run import replay
from freshrank.schema.examples import Examples
from freshrank.schema.heads import DISLIKE_HEAD

MIN_DISLIKES = 500


@dataclass(frozen=True)
class Outcome:
    """What a contest gives to judge. Each array has the log's rows, in the order shown.

    A prediction is NaN where its contender has none: `nightly` on the first day, and `baseline`
    where a score is missing or says nothing of that kind.
    """

    # [rows, labels] for each contender, the chosen model first. They know the logged position.
    predicted: dict[str, Array]
    ranked: dict[str, Array]  # the same without it, to order a slate by. Only this has `baseline`.
    labels: dict[str, Array]  # by kind, dislikes only if there are enough; Boolean unless numeric
    rows: Array  # [rows] the number of each in the log
    user: Array  # [rows], numbered from 0
    slate: Array  # [rows], likewise: one for each user and time
    user_class: Array  # [rows] UserClass
    frequent_item: Array  # [rows] bool
    second_half: Array  # [rows] bool
    position: Array  # [rows], or NO_POSITION
    baseline: str | None = None  # its column


def run_contest(
    settings: Settings,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    *,
    only: Collection[str] = RIVALS,
    baseline: str | None = None,
) -> tuple[Figures, Outcome]:
    """`only` names the rivals to run. For a `baseline`, read the log with `baseline_number`."""
    heads, has_dislikes = settings.heads, log.counts.dislikes >= MIN_DISLIKES
    columns = [column for column in range(len(heads)) if has_dislikes or column != DISLIKE_HEAD]
    first_half = log.counts.shown // 2
    scores = None if baseline is None else logged_scores(log, settings)
    recorder = _Recorder(columns, first_half, only)
    replayed = replay(settings, log, items, users, on_rows, recorder)

    rows = np.concatenate(recorder.rows)
    found = {name: concat(parts) for name, parts in recorder.predicted.items()}
    predicted = {settings.model: replayed.scores.predicted[rows][:, columns]}
    predicted |= {name: own.logged for name, own in found.items()}
    ranked = {settings.model: np.concatenate(recorder.ranked)}
    ranked |= {name: own.ranked for name, own in found.items()}
    for own in (predicted, ranked) if FROZEN in found else ():
        own[FROZEN] = np.where(np.isnan(own[FROZEN]), own[settings.model], own[FROZEN])
    if scores is not None:
        ranked[BASELINE] = scores[rows][:, columns]
        if np.isnan(ranked[BASELINE]).all():
            raise FreshrankError(f"{log.name}: only resent impressions have a score in {baseline}")
    user = log.shown["user"].gather(rows).rank("dense").to_numpy().astype(np.int64) - 1
    return replayed, Outcome(
        predicted=predicted,
        ranked=ranked,
        labels={
            heads[column].name: own if heads[column].numeric else own > 0
            for column, own in zip(columns, replayed.labels[rows].T[columns], strict=True)
        },
        rows=rows,
        user=user,
        slate=numbered(first_alike(user, log.shown["ts"].to_numpy()[rows])).numbers,
        user_class=np.concatenate(recorder.user_class),
        frequent_item=np.concatenate(recorder.frequent_item),
        second_half=np.arange(len(rows)) >= first_half,
        position=log.shown["position"].to_numpy()[rows],
        baseline=baseline,
    )


class _Recorder:
    """Keeps, batch by batch, what the rivals predicted and which classes each row was in."""

    def __init__(self, columns: list[int], first_half: int, names: Collection[str]) -> None:
        self._columns, self._names = columns, names
        timetables: dict[str, Timetable] = {FROZEN: Once(first_half), NIGHTLY: Nightly()}
        self._timetables = {name: own for name, own in timetables.items() if name in names}
        self.predicted: dict[str, list[Predicted]] = {}
        self.ranked: list[Array] = []  # the chosen model's
        self.rows: list[Array] = []
        self.user_class: list[Array] = []
        self.frequent_item: list[Array] = []

    def begin(self, shell: Embedded) -> None:
        if shell.trainer.arms.lead != shell.trainer.arms.control:
            raise FreshrankError(
                "--state has a promoted arm, and only the top level's model can be compared; undo "
                "the promotion, or leave out --baseline and --report"
            )
        self._item_classes = ItemClasses(shell.settings, shell.trainer.bundle.items)
        self._rivals = rivals(shell.settings, shell.catalogue, self._columns, self._names)
        scorer = shell.trainer.teach
        assert isinstance(scorer, SlateScorer)
        self._scorer = scorer
        scorer.inner = self._copies = Copies(shell.settings, self._timetables)

    def observe(self, examples: Examples, rows: Array) -> None:
        self.rows.append(rows)
        self.ranked.append(self._scorer.ranked[:, self._columns])
        self.user_class.append(user_classes(examples))
        self.frequent_item.append(self._item_classes.are_frequent(examples))
        for name, rival in self._rivals.items():
            self.predicted.setdefault(name, []).append(rival.learn(examples))
        for name, own in self._copies.predicted.items():
            both = self._scorer.split(own[:, self._columns])
            self.predicted.setdefault(name, []).append(Predicted(*both))
