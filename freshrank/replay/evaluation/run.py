"""`evaluate`: one replay in which every contender makes its own lists, and then their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from freshrank.config import Settings
from freshrank.config.models import ModelName
from freshrank.embedded.figures import Figures
from freshrank.errors import FreshrankError
from freshrank.inputs.files import Files, Source, read_files
from freshrank.kernels.columns import Array
from freshrank.replay.comparison.contenders import BASELINE, POPULARITY, RIVALS
from freshrank.replay.comparison.contest import run_contest
from freshrank.replay.comparison.logged_scores import baseline_number, flaw_of
from freshrank.replay.evaluation.catalogue import CatalogueChooser
from freshrank.replay.evaluation.choices import Choices, Lists, reordered, worth
from freshrank.replay.evaluation.design import HOW_TO_RANDOMISE, Among, Design, design_of
from freshrank.replay.evaluation.results import Evaluation, Result, judge
from freshrank.replay.evaluation.slates import PROPENSITY, propensity_number, slates_of
from freshrank.replay.run import replay
from freshrank.schema.heads import CLICK_HEAD

_NO_SCORES = "its column has no score for the items that were not shown, so it cannot choose them"


@dataclass(frozen=True)
class Question:
    """What is asked of a log. Where `top` or `among` is None, the log decides."""

    top: int | None = None
    among: Among | None = None
    is_shuffled: bool = False
    compare: bool = False
    baseline: str | None = None  # its column


def read_for(
    question: Question,
    settings: Settings,
    log: Source,
    items: Source | None = None,
    users: Source | None = None,
    context: Sequence[str] = (),
) -> tuple[Files, Design]:
    """Raises, before anything is learned, if the log can answer nothing."""
    if question.is_shuffled and question.among == "catalogue":
        raise FreshrankError(
            "--shuffled says nothing of the items that were not shown; leave out --among catalogue"
        )
    numbers = [] if question.baseline is None else [baseline_number(question.baseline)]
    numbers += [] if question.is_shuffled else [propensity_number(settings)]
    try:
        files = read_files(log, items, users, settings, context, numbers)
    except FreshrankError as error:
        if PROPENSITY not in str(error):
            raise
        raise FreshrankError(f"{error}\n{HOW_TO_RANDOMISE}") from None
    size = files.log.counts.shown
    chances = np.full(size, np.nan) if question.is_shuffled else files.log.numbers(PROPENSITY)
    slates = slates_of(files.log, chances)
    return files, design_of(slates, question.top, question.among, question.is_shuffled)


def evaluate(
    question: Question,
    settings: Settings,
    files: Files,
    design: Design,
    on_rows: Callable[[int], None] = lambda count: None,
) -> tuple[Evaluation, Lists]:
    """The estimates, and the lists that they are of."""
    settings = settings.model_copy(update={"state": None, "arms": {}})
    make = _reorder if design.among == "slate" else _choose
    choices, predicted, figures = make(question, settings, files, design, on_rows)
    labels, is_numeric = figures.labels[design.slates.row], [x.numeric for x in settings.heads]
    lists = Lists(choices, predicted, np.where(is_numeric, labels, labels > 0).astype(float))
    refused = {}
    if question.baseline is not None:
        scores = files.log.numbers(baseline_number(question.baseline).name)[design.slates.row]
        flaw = flaw_of(scores, labels[:, CLICK_HEAD]) if design.among == "slate" else _NO_SCORES
        if flaw:
            refused[BASELINE] = Result(flaw)
        else:
            choices[BASELINE] = reordered(
                design.slates, scores, predicted, design.top, settings.seed
            )
    found = judge(design, lists, settings.heads)
    found = replace(found, contenders=found.contenders | refused, misfits=figures.misfits)
    return found, lists


def _reorder(
    question: Question,
    settings: Settings,
    files: Files,
    design: Design,
    on_rows: Callable[[int], None],
) -> tuple[dict[str, Choices], Array, Figures]:
    only, slates, heads = (
        RIVALS if question.compare else [POPULARITY],
        design.slates,
        settings.heads,
    )
    figures, outcome = run_contest(settings, *files, on_rows, only=only)
    columns = [at for at, head in enumerate(heads) if head.name in outcome.labels]

    def by_row(ranked: Array) -> Array:
        """A kind that is too rare to be predicted counts as 0."""
        whole = np.full((figures.rows, len(heads)), np.nan)
        whole[outcome.rows] = 0
        whole[outcome.rows[:, None], columns] = ranked
        return whole[slates.row]

    predicted = by_row(outcome.ranked[settings.model])
    scores = {
        name: worth(by_row(x), settings.objective, heads) for name, x in outcome.ranked.items()
    }
    choices = {
        name: reordered(slates, own, predicted, design.top, settings.seed)
        for name, own in scores.items()
    }
    return choices, predicted, figures


def _choose(
    question: Question,
    settings: Settings,
    files: Files,
    design: Design,
    on_rows: Callable[[int], None],
) -> tuple[dict[str, Choices], Array, Figures]:
    models = dict.fromkeys([settings.model, *(get_args(ModelName) if question.compare else ())])
    chooser = CatalogueChooser(settings, design, list(models))
    # The shell's own ranker runs a batch ahead, and is of no use here, so it is the cheapest.
    figures = replay(settings.model_copy(update={"model": "ftrl"}), *files, on_rows, chooser)
    return chooser.choices, chooser.predicted, figures
