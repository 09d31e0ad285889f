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
from freshrank.replay.comparison.contenders import Contender, by_head, rivals
from freshrank.replay.run import replay
from freshrank.schema.examples import Examples

MIN_DISLIKES = 500


@dataclass(frozen=True)
class Outcome:
    """Each array has a row for each row of the log, in the order shown."""

    predicted: dict[str, Array]  # [rows, labels] for each contender, the chosen model first
    labels: dict[str, Array]  # click, and dislike if the log has enough
    user: Array  # numbered from 0
    user_class: Array
    frequent_item: Array
    second_half: Array


def run_contest(
    settings: Settings,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    *,
    with_rivals: bool = True,
) -> tuple[Figures, Outcome]:
    labels = ["click", "dislike"] if log.counts.dislikes >= MIN_DISLIKES else ["click"]
    first_half = log.counts.shown // 2
    recorder = _Recorder(len(labels), first_half, with_rivals)
    replayed = replay(settings, log, items, users, on_rows, recorder)

    rows = np.concatenate(recorder.rows)
    predicted: dict[str, Array] = {settings.model: by_head(replayed.scores)[rows]}
    predicted |= {name: np.concatenate(parts) for name, parts in recorder.predicted.items()}
    return replayed, Outcome(
        predicted={name: heads[:, : len(labels)] for name, heads in predicted.items()},
        labels={label: replayed.labels[rows, head] > 0 for head, label in enumerate(labels)},
        user=log.shown["user"].gather(rows).rank("dense").to_numpy().astype(np.int64) - 1,
        user_class=np.concatenate(recorder.user_class),
        frequent_item=np.concatenate(recorder.frequent_item),
        second_half=np.arange(len(rows)) >= first_half,
    )


class _Recorder:
    """Keeps, batch by batch, what the rivals predicted and which classes each row was in."""

    def __init__(self, heads: int, first_half: int, with_rivals: bool) -> None:
        self._heads, self._first_half, self._with_rivals = heads, first_half, with_rivals
        self._rivals: dict[str, Contender] = {}
        self.predicted: dict[str, list[Array]] = {}
        self.rows: list[Array] = []
        self.user_class: list[Array] = []
        self.frequent_item: list[Array] = []

    def begin(self, shell: Embedded) -> None:
        self._item_classes = ItemClasses(shell.settings, shell.trainer.bundle.items)
        if self._with_rivals:
            self._rivals = rivals(shell.settings, shell.catalogue, self._heads, self._first_half)

    def observe(self, examples: Examples, rows: Array) -> None:
        self.rows.append(rows)
        self.user_class.append(user_classes(examples))
        self.frequent_item.append(self._item_classes.are_frequent(examples))
        for name, rival in self._rivals.items():
            self.predicted.setdefault(name, []).append(rival.learn(examples))
