"""What a team could run instead of freshrank, learning from the same examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, length, take
from freshrank.models.features.quantiles import Quantiles
from freshrank.schema.examples import IS_JOINED, Examples, Step, head_columns
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import BUILT_IN, Heads
from freshrank.state.items.catalogue import Catalogue

PRIOR_ROWS = 10
RIVER_ALPHA = 0.2  # between what suits KuaiRand (0.1) and MovieLens (0.4)

_Features = dict[Any, float]


class Predicted(NamedTuple):
    """What a contender said of some impressions. Both are [impressions, columns]."""

    logged: Array  # in the position where each was shown
    ranked: Array  # whatever its position, to order its slate by


class _Told(NamedTuple):
    """An impression, the labels of a closed window, or a change to such labels."""

    kind: Step  # SHOWN, CLOSED or CORRECTED
    serial: int
    item: int
    before: list[float]  # by head; all 0 but in a correction
    after: list[float]


class _Labels:
    """Holds the feedback on open windows, which counts only once they close."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._joined: dict[int, dict[int, float]] = {}  # by serial, then by column

    def walk(self, examples: Examples) -> Iterator[_Told]:
        steps = examples.steps[examples.steps["kind"] != Step.CLICKED]
        names = "kind", "serial", "item", "labels", "change", "total"
        columns = head_columns(steps, self._heads).tolist()
        declared = [0.0] * (len(self._heads) - len(BUILT_IN))
        rows = zip(columns, *(steps[name].tolist() for name in names), strict=True)
        for column, kind, serial, item, labels, change, total in rows:
            if IS_JOINED[kind]:
                if column > 0:
                    self._joined.setdefault(serial, {})[column] = total
                continue
            # A correction's labels are changes, and -1 takes one back.
            before = [*(float(label < 0) for label in labels), *declared]
            after = [*(float(label > 0) for label in labels), *declared]
            if kind == Step.CORRECTED:
                if column > 0:
                    before[column], after[column] = total - change, total
            elif kind != Step.SHOWN:
                kind = Step.CLOSED
                for own, value in self._joined.pop(serial, {}).items():
                    after[own] = value
            yield _Told(kind, serial, item, before, after)


class Popularity:
    """Each item's running mean, starting from `PRIOR_ROWS` rows at the running mean of all."""

    def __init__(self, heads: Heads, columns: list[int]) -> None:
        self._labels = _Labels(heads)
        # The key None counts all items together.
        self._closed: Counter[int | None] = Counter()
        self._sums = {column: defaultdict[int | None, float](float) for column in columns}

    def learn(self, examples: Examples) -> Predicted:
        predicted = []
        for kind, _, item, before, after in self._labels.walk(examples):
            if kind == Step.SHOWN:
                predicted.append([self._mean(sums, item) for sums in self._sums.values()])
                continue
            for key in (item, None):
                self._closed[key] += kind == Step.CLOSED
                for column, sums in self._sums.items():
                    sums[key] += after[column] - before[column]
        means = np.reshape(predicted, (-1, len(self._sums)))
        return Predicted(means, means)

    def predict(self, items: Array) -> Array:
        """[items, columns], as things stand."""
        keys = items.tolist()
        return np.array([[self._mean(sums, x) for x in keys] for sums in self._sums.values()]).T

    def _mean(self, sums: dict[int | None, float], item: int) -> float:
        closed = self._closed
        overall = (sums[None] + 1) / (closed[None] + 2)
        return (sums[item] + PRIOR_ROWS * overall) / (closed[item] + PRIOR_ROWS)


class _RiverHead:
    """Logistic regression or, for a number, Poisson regression on its ratio to the mean."""

    def __init__(self, is_numeric: bool) -> None:
        from river import linear_model, optim  # slow to import, and only this needs it

        ftrl = optim.FTRLProximal(alpha=RIVER_ALPHA, l1=0, l2=1)
        self._model: Any = (
            linear_model.LinearRegression(ftrl, optim.losses.Poisson())
            if is_numeric
            else linear_model.LogisticRegression(ftrl)
        )
        self._is_numeric, self._sum, self._rows = is_numeric, 1.0, 1

    def predict(self, x: _Features) -> float:
        if self._is_numeric:
            return float(self._model.predict_one(x)) * self._sum / self._rows
        return float(self._model.predict_proba_one(x)[True])

    def learn(self, x: _Features, label: float, weight: int = 1) -> None:
        self._sum, self._rows = max(self._sum + weight * label, 1), self._rows + weight
        y = label * max(self._rows, 1) / self._sum if self._is_numeric else bool(label)
        self._model.learn_one(x, y, w=weight)


class RiverFtrl:
    """River's linear models under FTRL, over ids, attributes, context and position."""

    def __init__(self, heads: Heads, columns: list[int], catalogue: Catalogue) -> None:
        self._labels = _Labels(heads)
        self._models = {column: _RiverHead(heads[column].numeric) for column in columns}
        self._catalogue = catalogue
        self._quantiles = Quantiles()
        self._open: dict[int, _Features] = {}
        self._top = math.inf  # the least position so far

    def learn(self, examples: Examples) -> Predicted:
        features, logged, ranked = self._features(examples), [], []
        for kind, serial, _, before, after in self._labels.walk(examples):
            if kind == Step.SHOWN:
                x, at_top = next(features)
                self._open[serial] = x
                logged.append(self._predict(x))
                ranked.append(logged[-1] if at_top is x else self._predict(at_top))
                continue
            x = self._open.pop(serial) if kind == Step.CLOSED else next(features)[0]
            for column, model in self._models.items():
                if kind == Step.CORRECTED:
                    if before[column] == after[column]:
                        continue
                    model.learn(x, before[column], -1)  # or it would count as a second row
                model.learn(x, after[column])
        return Predicted(*(np.reshape(own, (-1, len(self._models))) for own in (logged, ranked)))

    def _predict(self, x: _Features) -> list[float]:
        return [model.predict(x) for model in self._models.values()]

    def _features(self, examples: Examples) -> Iterator[tuple[_Features, _Features]]:
        """For each impression and each correction, in order: as shown, and as if at the top."""
        steps, views = examples.steps, examples.views
        steps = steps[np.isin(steps["kind"], (Step.SHOWN, Step.CORRECTED))]
        columns = (
            self._catalogue.attributes(steps["item"]),
            take(views.profile, steps["view_row"]),
            take(views.context, steps["view_row"]),
        )
        for tokens in columns:  # a linear model needs its numbers bucketed, as ours has them
            self._quantiles.observe(tokens)
        users = views.facts["user"][steps["view_row"]].tolist()
        items, positions = steps["item"].tolist(), steps["position"].tolist()
        self._top = min([self._top, *(set(positions) - {NO_POSITION})])
        top = {} if math.isinf(self._top) else {f"position {self._top}": 1.0}
        for row in range(length(steps)):
            names = [f"user {users[row]}", f"item {items[row]}"]
            for tokens in columns:
                names += tokens.row(row).tolist()
            x = dict.fromkeys(names, 1.0)
            own = {} if positions[row] == NO_POSITION else {f"position {positions[row]}": 1.0}
            yield (x | own, x | top) if own or top else (x, x)
