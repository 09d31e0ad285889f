"""What each contender would have put in the top places, and how it reorders a slate."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from freshrank.core.serving.objective import weighted
from freshrank.kernels.columns import Array
from freshrank.replay.evaluation.estimators import NOT_CHOSEN
from freshrank.replay.evaluation.slates import Slates
from freshrank.schema.heads import CLICK_HEAD, Heads


class Choices(NamedTuple):
    """One contender's lists, told by the rows of `Slates`."""

    judged: Array  # [rows] whether it could make a list for this slate
    place: Array  # [rows] the top place that it gives this row's item, or NOT_CHOSEN
    item: Array  # [rows] what it puts at this row's place
    expected: Array  # [rows, heads] the reward model's prediction for that item


class Lists(NamedTuple):
    """Everyone's choices, the chosen model's first. That one is also the reward model."""

    choices: dict[str, Choices]
    predicted: Array  # [rows, heads] for the logged item, as if it stood first
    feedback: Array  # [rows, heads]


def worth(predicted: Array, objective: Mapping[str, float], heads: Heads) -> Array:
    """What a contender orders by: the objective, or else the chance of a click."""
    return weighted(predicted, objective, heads, otherwise=predicted[..., CLICK_HEAD].copy())


def tie_breaker(seed: int) -> np.random.Generator:
    """Ties broken by the logged order would agree with it too often. The stream is its own, as
    whoever shuffled the log may have used the same seed."""
    return np.random.default_rng([seed, *b"ties"])


def reordered(slates: Slates, scores: Array, predicted: Array, top: int, seed: int) -> Choices:
    """Each slate by its scores. One that lacks any is not judged."""
    order = np.lexsort((tie_breaker(seed).random(len(scores)), -scores, slates.slate))
    place = np.empty(len(order), np.int64)
    place[order] = np.where(slates.place < top, slates.place, NOT_CHOSEN)
    judged = slates.wholly(~np.isnan(scores + predicted[:, CLICK_HEAD]))
    return Choices(judged, place, slates.item[order], predicted[order])
