"""What the trainer learns for retrieval: item counts, co-clicks and UniRec, kept in step."""

from collections.abc import Iterator

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.models.unirec.inputs import Clicks, Histories
from freshrank.schema.examples import Examples, Step
from freshrank.schema.features import CLICKS
from freshrank.state.items.coclicks import PAIRED_CLICKS
from freshrank.state.items.stats import Items


def learn_items(bundle: ModelBundle, examples: Examples) -> None:
    for _ in learning_items(bundle, examples):
        pass


def learning_items(bundle: ModelBundle, examples: Examples) -> Iterator[None]:
    """Cut at each click that fills a minibatch, so that UniRec steps on the counts of that moment.

    A backlog thus trains the very model that live traffic would have. It yields after each cut.
    """
    steps, unirec = examples.steps, bundle.unirec
    if unirec is None:
        count_items(bundle.items, examples, steps)
        return
    clicks, start = np.flatnonzero(steps["kind"] == Step.CLICKED), 0
    while start < len(steps):
        now, clicks = np.split(clicks, [unirec.room])
        stop = now[-1] + 1 if len(now) == unirec.room else len(steps)
        unirec.admit(count_items(bundle.items, examples, steps[start:stop]))
        if len(now):
            before = Histories.of(examples.views, steps["view_row"][now])
            unirec.learn(Clicks(steps["item"][now], before))
        start = stop
        yield


def count_items(items: Items, examples: Examples, steps: Array) -> Array:
    """Count and pair the items of these steps, and return the slots that went to new ones."""
    views = examples.views
    seen, clicked, clicks, earlier, gaps_s = _sift(steps, views.history, views.ages_s)
    taken = items.observe(seen, clicked, examples.item_names)
    items.pair(clicks, earlier, gaps_s)
    return taken


@kernel
def _sift(steps: Array, history: Array, ages_s: Array) -> tuple[Array, Array, Array, Array, Array]:
    """The items seen, and whether by a click. Then the clicks, with those just before each."""
    seen, clicked = np.empty(len(steps), np.int64), np.empty(len(steps), np.bool_)
    items, views = np.empty(len(steps), np.int64), np.empty(len(steps), np.int64)
    sightings = clicks = 0
    for step in steps:
        seen[sightings] = items[clicks] = step.item
        clicked[sightings], views[clicks] = step.kind == Step.CLICKED, step.view_row
        sightings += (step.kind == Step.CLICKED) | (step.kind == Step.SHOWN)
        clicks += step.kind == Step.CLICKED
    paired = min(PAIRED_CLICKS, history.shape[2])
    earlier, gaps_s = np.empty((clicks, paired), np.int64), np.empty((clicks, paired), np.float32)
    for click in range(clicks):
        for back in range(paired):
            earlier[click, back] = history[views[click], CLICKS, back]
            gaps_s[click, back] = ages_s[views[click], CLICKS, back]
    return seen[:sightings], clicked[:sightings], items[:clicks], earlier, gaps_s
