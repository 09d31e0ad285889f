"""What a team could run instead of freshrank, learning from the same examples."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array, length, take
from freshrank.models.features.quantiles import Quantiles
from freshrank.schema.examples import NO_VIEW, Examples, Step
from freshrank.schema.features import NO_POSITION
from freshrank.state.items.catalogue import Catalogue

PRIOR_ROWS = 10
RIVER_ALPHA = 0.2  # between what suits KuaiRand (0.1) and MovieLens (0.4)

_Features = dict[Any, float]


class Popularity:
    """Each item's running rate, starting from `PRIOR_ROWS` rows at the running rate of all."""

    def __init__(self, heads: int) -> None:
        self._heads = range(heads)
        # The key None counts all items together.
        self._closed: Counter[int | None] = Counter()
        self._positives: list[Counter[int | None]] = [Counter() for _ in self._heads]

    def learn(self, examples: Examples) -> Array:
        predicted = []
        for kind, _, item, labels in _walk(examples.without_actions()):
            if kind == Step.SHOWN:
                predicted.append([self._rate(head, item) for head in self._heads])
                continue
            for key in (item, None):
                self._closed[key] += kind != Step.CORRECTED
                for head in self._heads:
                    self._positives[head][key] += labels[head]
        return np.reshape(predicted, (-1, len(self._heads)))

    def _rate(self, head: int, item: int) -> float:
        positives, closed = self._positives[head], self._closed
        overall = (positives[None] + 1) / (closed[None] + 2)
        return (positives[item] + PRIOR_ROWS * overall) / (closed[item] + PRIOR_ROWS)


class RiverFtrl:
    """River's logistic regression under FTRL, over ids, attributes, context and position."""

    def __init__(self, heads: int, catalogue: Catalogue) -> None:
        from river import linear_model, optim  # slow to import, and only this needs it

        self._models = [
            linear_model.LogisticRegression(optim.FTRLProximal(alpha=RIVER_ALPHA, l1=0, l2=1))
            for _ in range(heads)
        ]
        self._catalogue = catalogue
        self._quantiles = Quantiles()
        self._open: dict[int, _Features] = {}

    def learn(self, examples: Examples) -> Array:
        examples = examples.without_actions()
        features, predicted = self._features(examples), []
        for kind, serial, _, labels in _walk(examples):
            if kind == Step.SHOWN:
                x = self._open[serial] = next(features)
                predicted.append([model.predict_proba_one(x)[True] for model in self._models])
            elif kind == Step.CORRECTED:
                x = next(features)
                for model, label in zip(self._models, labels, strict=False):
                    if label:  # take the false label back, or it would count as a second row
                        model.learn_one(x, label < 0, w=-1)
                        model.learn_one(x, label > 0)
            else:
                x = self._open.pop(serial)
                for model, label in zip(self._models, labels, strict=False):
                    model.learn_one(x, bool(label))
        return np.reshape(predicted, (-1, len(self._models)))

    def _features(self, examples: Examples) -> Iterator[_Features]:
        """For each impression and each correction, in order."""
        steps, views = examples.steps, examples.views
        steps = steps[(steps["view_row"] != NO_VIEW) & (steps["kind"] != Step.CLICKED)]
        columns = (
            self._catalogue.attributes(steps["item"]),
            take(views.profile, steps["view_row"]),
            take(views.context, steps["view_row"]),
        )
        for tokens in columns:  # a linear model needs its numbers bucketed, as ours has them
            self._quantiles.observe(tokens)
        users = views.facts["user"][steps["view_row"]].tolist()
        items, positions = steps["item"].tolist(), steps["position"].tolist()
        for row in range(length(steps)):
            names = [f"user {users[row]}", f"item {items[row]}"]
            if positions[row] != NO_POSITION:
                names.append(f"position {positions[row]}")
            for tokens in columns:
                names += tokens.row(row).tolist()
            yield dict.fromkeys(names, 1.0)


def _walk(examples: Examples) -> Iterator[tuple[int, int, int, list[int]]]:
    """A click is not yet a label: it counts when its impression's window closes."""
    steps = examples.steps[examples.steps["kind"] != Step.CLICKED]
    return zip(
        *(steps[name].tolist() for name in ("kind", "serial", "item", "labels")), strict=True
    )
