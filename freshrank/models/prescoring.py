"""Scores thousands of items for a user at once, by the parts of the ranker that add up.

Those are an item's own weights, the user's weights for its attributes, the factorisation, and the
weights of repeats. A regression of its own learns how much each part is worth.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.jit import inlined, kernel, routine
from freshrank.kernels.key_index import numbered
from freshrank.kernels.keysets import cell_of
from freshrank.kernels.selection import floor_of_best
from freshrank.kernels.tables import DroppedUpdates, Table
from freshrank.models.factors import model as factors
from freshrank.models.factors import vectors
from freshrank.models.factors.vectors import BIASES, SIZE, attributes_of
from freshrank.models.features import crosses, dense
from freshrank.models.features.counters import Weights, click_weight, prefetch_weight
from freshrank.models.features.crosses import Features
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.kalman import Prior, Regression
from freshrank.models.linear.targets import Targets
from freshrank.models.pool import KEPT_TRAITS, Pool
from freshrank.schema.features import CLICKS, Operation, UserFeatures
from freshrank.schema.heads import CLICK_HEAD
from freshrank.schema.tokens import mix

_PARTS = 10
_ITEM, _ATTRIBUTES, _LIKED, _MOOD, _TRAITS, _REPEAT, _TASTE, _BIAS, _LATELY, _AGE = range(_PARTS)
_SUMMED = np.arange(_PARTS) <= _TASTE  # the Bayesian model's logit has these once each
_GROUPS = {
    crosses.ITEM: _ITEM,
    crosses.ITEM_TODAY: _ITEM,
    crosses.ATTRIBUTE: _ATTRIBUTES,
    crosses.USER_ATTRIBUTE: _LIKED,
    crosses.USER_ATTRIBUTE_NOW: _MOOD,
    crosses.PROFILE_ATTRIBUTE: _TRAITS,
    crosses.CONTEXT_ATTRIBUTE: _TRAITS,
    crosses.REPEAT: _REPEAT,
}
_SIGNALS = {
    factors.TASTE: _TASTE,
    factors.ITEM_BIAS: _BIAS,
    factors.LIKE_CLICKED: _LATELY,
    factors.AGE: _AGE,
}
# Pairs of a logged column and its part. One more part holds the groups that a scan leaves out.
_COLUMNS = np.array(
    [
        (dense.click_column(bayesian_lr.MEANS + g), _GROUPS.get(g, _PARTS))
        for g in range(crosses.GROUPS)
    ]
    + [(dense.FACTORS.start + signal, part) for signal, part in _SIGNALS.items()]
)
_LIKINGS = crosses.USER_ATTRIBUTE, crosses.USER_ATTRIBUTE_NOW
_PRIOR = Prior(variance=0.02, drift=1e-6)
_AHEAD = 8  # weights on their way from memory


class _Model(NamedTuple):
    weights: Weights
    rows: Array  # of the factorisation
    worth: Array  # of each part
    now_s: int


class Prescorer:
    """A first, rough pass of the ranker. It also says how unsure the ranker is of an item."""

    def __init__(
        self, statistics: dense.Dense, bucket: Callable[[Ragged], Ragged], dropped: DroppedUpdates
    ) -> None:
        """`bucket` turns numbers into their quantiles."""
        self._weights, self._factors, self._bucket = statistics.weights, statistics.factors, bucket
        self._regression = Regression(_PARTS + 1, CLICK_HEAD, _PRIOR, dropped)

    def learn(self, targets: Targets, logged: Array) -> None:
        labels = take(targets, targets.schedule.taking(Operation.LEARN))
        self._regression.walk(labels, *_parts(logged, labels.schedule.row))

    @property
    def liking_deviation(self) -> float:
        """How much this feed's users differ in their liking for one attribute, in log-odds."""
        precisions = self._weights.priors[0, :, CLICK_HEAD, bayesian_lr.PRECISION].tolist()
        return math.sqrt(sum(1 / precisions[group] for group in _LIKINGS))

    def deviations(self, items: Array) -> Array:
        """The standard deviation of each item's own log-odds of a click."""
        return _deviations(self._weights, np.ascontiguousarray(items), self._factors.now_s)

    def pool(self, keys: Array, attributes: Ragged, optimism: float) -> Pool:
        """Each item's score is raised by so many of its deviations."""
        attributes = self._bucket(attributes)
        numbers, firsts = numbered(attributes.values)
        tokens = attributes.values[firsts]
        scores, own, inverse_lengths = _describe(self._model(), keys, attributes, tokens, numbers)
        scores += optimism * self.deviations(keys)
        return Pool.of(
            keys, scores, own, inverse_lengths, tokens, Ragged(attributes.starts, numbers)
        )

    def best(
        self, pool: Pool, users: UserFeatures, seen: Ragged, excluded: Ragged, count: int
    ) -> Array:
        """[users, count] keys, the best first, padded with 0."""
        context, profile = self._bucket(users.context), self._bucket(users.profile)
        users = users._replace(context=context, profile=profile)
        return _best(self._model(), pool, users, seen, excluded, count)

    def tables(self) -> dict[str, Table]:
        return {"weights": self._regression.weights, "covariance": self._regression.learned}

    def _model(self) -> _Model:
        worth = self._regression.weights.values[0, :_PARTS] + _SUMMED
        worth[_TASTE] *= self._factors.scale
        return _Model(self._weights, self._factors.rows.values, worth, self._factors.now_s)


@kernel
def _parts(logged: Array, rows: Array) -> tuple[Array, Array]:
    """[rows, parts + 1], and the sum of those that the Bayesian model adds up."""
    parts, logits = np.zeros((len(rows), _PARTS + 1), np.float32), np.zeros(len(rows))
    for at, row in enumerate(rows):
        for column, part in _COLUMNS:
            parts[at, part] += logged[row, column]
            logits[at] += logged[row, column] * (part == _PARTS or part <= _TASTE)
    return parts, logits


@kernel
def _deviations(weights: Weights, items: Array, now_s: int) -> Array:
    variances = np.zeros(len(items))
    for i, item in enumerate(items):
        for group in crosses.ITEM, crosses.ITEM_TODAY:
            _prefetch(weights, group, 0, items, i + _AHEAD)
            variances[i] += click_weight(weights, mix(group, item), group, now_s)[1]
    return np.sqrt(variances)


@inlined
def _mean(weights: Weights, group: int, left: int, right: int, now_s: int) -> float:
    return click_weight(weights, mix(left + group, right), group, now_s)[0]


@inlined
def _prefetch(weights: Weights, group: int, left: int, rights: Array, at: int) -> None:
    if at < len(rights):
        prefetch_weight(weights, mix(left + group, rights[at]))


@kernel
def _describe(
    model: _Model, keys: Array, attributes: Ragged, tokens: Array, numbers: Array
) -> tuple[Array, Array, Array]:
    """`numbers` says which of the distinct `tokens` each of the attributes is."""
    weights, rows, worth, now_s = model
    of_tokens = np.empty(len(tokens))
    for i, token in enumerate(tokens):
        _prefetch(weights, crosses.ATTRIBUTE, 0, tokens, i + _AHEAD)
        of_tokens[i] = worth[_ATTRIBUTES] * _mean(weights, crosses.ATTRIBUTE, 0, token, now_s)
    scores, inverse_lengths = np.empty(len(keys), np.float32), np.empty(len(keys), np.float32)
    out, vector = np.empty((SIZE, len(keys)), np.float32), np.empty(SIZE, np.float32)
    for i, key in enumerate(keys):
        row = vectors.write_vector(rows, key, attributes_of(attributes, i), vector)
        score = worth[_BIAS] * vector[0] + worth[_AGE] * vectors.age_of(rows, row, now_s)
        for group in crosses.ITEM, crosses.ITEM_TODAY:
            _prefetch(weights, group, 0, keys, i + _AHEAD)
            score += worth[_ITEM] * _mean(weights, group, 0, key, now_s)
        for at in range(attributes.starts[i], attributes.starts[i + 1]):
            score += of_tokens[numbers[at]]
        scores[i], inverse_lengths[i] = score, 1 / vectors.length_of(vector)
        for lane in range(SIZE):
            out[lane, i] = vector[lane]
    return scores, out, inverse_lengths


@kernel
def _best(
    model: _Model, pool: Pool, users: UserFeatures, seen: Ragged, excluded: Ragged, count: int
) -> Array:
    found, scores = np.zeros((len(users.facts), count), np.int64), np.empty_like(pool.scores)
    worst, best, queries = (
        np.empty(count),
        np.empty(count, np.int64),
        np.empty((2, SIZE), np.float32),
    )
    totals, room = np.empty(len(pool.tokens), np.float32), crosses.REPEAT_FEATURES
    keys, groups, values = (
        np.empty(room, np.int64),
        np.empty(room, np.int8),
        np.empty(room, np.float32),
    )
    for user in range(len(found)):
        _start_from_vectors(model, pool, users, user, queries, scores)
        _add_attributes(model, pool, users, user, totals, scores)
        own = seen.values[seen.starts[user] : seen.starts[user + 1]]
        _add_repeats(model, pool, own, Features(keys, keys, groups, values), scores)
        for at in range(excluded.starts[user], excluded.starts[user + 1]):
            item = pool.items[cell_of(pool.cells, excluded.values[at])]
            if item >= 0:
                scores[item] = -math.inf
        for i in range(count):
            worst[i], best[i] = math.inf, -1
        floor = floor_of_best(scores, count)
        for item in range(len(scores)):
            if scores[item] >= floor and scores[item] > -worst[0]:
                heaps.pop(worst, best, count)
                heaps.push(worst, best, count - 1, -np.float64(scores[item]), item)
        for size in range(count, 0, -1):
            item = heaps.pop(worst, best, size)
            found[user, size - 1] = pool.keys[item] if item >= 0 else 0
    return found


@routine
def _start_from_vectors(
    model: _Model, pool: Pool, users: UserFeatures, user: int, queries: Array, scores: Array
) -> None:
    lasting, lately = queries[0], queries[1]
    profile = attributes_of(users.profile, user)
    vectors.write_vector(model.rows, ~users.facts[user].user, profile, lasting)
    vectors.write_lately(
        model.rows, users.history[user, CLICKS], users.ages_s[user, CLICKS], lately
    )
    for item in range(len(scores)):
        scores[item] = pool.scores[item]
    for lane in range(BIASES, SIZE):
        taste = np.float32(model.worth[_TASTE] * lasting[lane])
        mood, own = np.float32(model.worth[_LATELY] * lately[lane]), pool.vectors[lane]
        for item in range(len(scores)):
            scores[item] += own[item] * (taste + mood * pool.inverse_lengths[item])


@routine
def _add_attributes(
    model: _Model, pool: Pool, users: UserFeatures, user: int, totals: Array, scores: Array
) -> None:
    weights, _, worth, _ = model
    key, now_s = users.facts[user].user, max(users.facts[user].ts // 1000, 0)
    for i, token in enumerate(pool.tokens):
        _prefetch(weights, crosses.USER_ATTRIBUTE, key, pool.tokens, i + _AHEAD)
        liked = _mean(weights, crosses.USER_ATTRIBUTE, key, token, now_s)
        # The two are learned together, and most users have met few of the attributes.
        mood = _mean(weights, crosses.USER_ATTRIBUTE_NOW, key, token, now_s) if liked else 0
        totals[i] = worth[_LIKED] * liked + worth[_MOOD] * mood
    for trait in attributes_of(users.profile, user):
        _add_trait(model, pool, crosses.PROFILE_ATTRIBUTE, trait, totals)
    for trait in attributes_of(users.context, user):
        _add_trait(model, pool, crosses.CONTEXT_ATTRIBUTE, trait, totals)
    for i, total in enumerate(totals):
        for item in pool.holders.values[pool.holders.starts[i] : pool.holders.starts[i + 1]]:
            scores[item] += total


@routine
def _add_trait(model: _Model, pool: Pool, group: int, trait: int, totals: Array) -> None:
    row = trait % KEPT_TRAITS
    own = pool.trait_weights[row]
    if pool.traits[row] != trait or not trait:
        pool.traits[row] = trait
        for i, token in enumerate(pool.tokens):
            _prefetch(model.weights, group, trait, pool.tokens, i + _AHEAD)
            own[i] = model.worth[_TRAITS] * _mean(model.weights, group, trait, token, model.now_s)
    for i in range(len(totals)):
        totals[i] += own[i]


@routine
def _add_repeats(model: _Model, pool: Pool, seen: Array, features: Features, scores: Array) -> None:
    for exposure in seen:
        item = pool.items[cell_of(pool.cells, exposure.item)]
        for i in range(crosses.add_repeats(features, 0, exposure) if item >= 0 else 0):
            mean, _ = click_weight(model.weights, features.keys[i], crosses.REPEAT, 0)
            amount = crosses.amount(crosses.REPEAT, features.values[i])
            scores[item] += model.worth[_REPEAT] * mean * amount
