"""One replay, joined once, in which every contender is given the same examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from freshrank.config import Settings
from freshrank.embedded.figures import Figures
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import Log
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes
from freshrank.replay.comparison.classes import ItemClasses, user_classes
from freshrank.replay.comparison.contenders import Contender, rivals
from freshrank.replay.run import replay
from freshrank.schema.examples import Examples
from freshrank.schema.heads import DISLIKE_HEAD

MIN_DISLIKES = 500


@dataclass(frozen=True)
class Outcome:
    """What a contest gives to judge. Each array has the log's rows, in the order shown."""

    predicted: dict[str, Array]  # [rows, labels] for each contender, the chosen model first
    labels: dict[str, Array]  # by kind, dislikes only if there are enough; Boolean unless numeric
    user: Array  # [rows], numbered from 0
    user_class: Array  # [rows] UserClass
    frequent_item: Array  # [rows] bool
    second_half: Array  # [rows] bool


def run_contest(
    settings: Settings,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    *,
    with_rivals: bool = True,
) -> tuple[Figures, Outcome]:
    heads, has_dislikes = settings.heads, log.counts.dislikes >= MIN_DISLIKES
    columns = [column for column in range(len(heads)) if has_dislikes or column != DISLIKE_HEAD]
    first_half = log.counts.shown // 2
    recorder = _Recorder(columns, first_half, with_rivals)
    replayed = replay(settings, log, items, users, on_rows, recorder)

    rows = np.concatenate(recorder.rows)
    predicted: dict[str, Array] = {settings.model: replayed.scores.predicted[rows][:, columns]}
    predicted |= {name: np.concatenate(parts) for name, parts in recorder.predicted.items()}
    return replayed, Outcome(
        predicted=predicted,
        labels={
            heads[column].name: own if heads[column].numeric else own > 0
            for column, own in zip(columns, replayed.labels[rows].T[columns], strict=True)
        },
        user=log.shown["user"].gather(rows).rank("dense").to_numpy().astype(np.int64) - 1,
        user_class=np.concatenate(recorder.user_class),
        frequent_item=np.concatenate(recorder.frequent_item),
        second_half=np.arange(len(rows)) >= first_half,
    )


class _Recorder:
    """Keeps, batch by batch, what the rivals predicted and which classes each row was in."""

    def __init__(self, columns: list[int], first_half: int, with_rivals: bool) -> None:
        self._columns, self._first_half, self._with_rivals = columns, first_half, with_rivals
        self._rivals: dict[str, Contender] = {}
        self.predicted: dict[str, list[Array]] = {}
        self.rows: list[Array] = []
        self.user_class: list[Array] = []
        self.frequent_item: list[Array] = []

    def begin(self, shell: Embedded) -> None:
        self._item_classes = ItemClasses(shell.settings, shell.trainer.bundle.items)
        if self._with_rivals:
            self._rivals = rivals(shell.settings, shell.catalogue, self._columns, self._first_half)

    def observe(self, examples: Examples, rows: Array) -> None:
        self.rows.append(rows)
        self.user_class.append(user_classes(examples))
        self.frequent_item.append(self._item_classes.are_frequent(examples))
        for name, rival in self._rivals.items():
            self.predicted.setdefault(name, []).append(rival.learn(examples))
