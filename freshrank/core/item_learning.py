"""What the trainer learns for retrieval: item counts, co-clicks and UniRec, kept in step."""

import numpy as np

from freshrank.columns import Array
from freshrank.core.knowledge import Knowledge
from freshrank.examples import Examples, Step
from freshrank.models.base import CLICKS
from freshrank.models.unirec.inputs import Clicks, Histories
from freshrank.state.coclicks import PAIRED_CLICKS
from freshrank.state.items import Items


def learn_items(knowledge: Knowledge, examples: Examples) -> None:
    """Cut at each click that fills a minibatch, so that UniRec steps on the counts of that moment.

    A backlog thus trains the very model that live traffic would have.
    """
    steps, unirec = examples.steps, knowledge.unirec
    if unirec is None:
        count_items(knowledge.items, examples, steps)
        return
    clicks, start = np.flatnonzero(steps["kind"] == Step.CLICKED), 0
    while start < len(steps):
        now, clicks = np.split(clicks, [unirec.room])
        stop = now[-1] + 1 if len(now) == unirec.room else len(steps)
        unirec.vectors.reset(count_items(knowledge.items, examples, steps[start:stop]))
        if len(now):
            before = Histories.of(examples.views, steps["view_row"][now])
            unirec.learn(Clicks(steps["item"][now], before))
        start = stop


def count_items(items: Items, examples: Examples, steps: Array) -> Array:
    """Count and pair the items of these steps, and return the slots that went to new ones."""
    clicked = steps["kind"] == Step.CLICKED
    seen = clicked | (steps["kind"] == Step.SHOWN)
    taken = items.observe(steps["item"][seen], clicked[seen], examples.item_names)
    just_before = steps["view_row"][clicked], CLICKS, slice(PAIRED_CLICKS)
    earlier = np.ascontiguousarray(examples.views.history[just_before])
    items.pair(steps["item"][clicked], earlier, examples.views.ages_s[just_before])
    return taken
