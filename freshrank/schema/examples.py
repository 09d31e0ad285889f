"""Examples, which workers send to the trainer: raw ids and the user's side of each event."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, concat, length, order_by, take
from freshrank.kernels.key_index import numbered
from freshrank.schema.features import EXPOSURE, UserFeatures
from freshrank.schema.heads import BUILT_IN, Head, Heads

NO_VIEW = UNKNOWN_HEAD = -1
NO_FEATURES = 0  # this row of `Examples.features` is always empty
SERIAL_BITS = 50  # below the partition's number, so that serials are unique across partitions
BUILT_IN_LABELS = len(BUILT_IN)


class Step(IntEnum):
    """What a step reports. Steps at one time are taken in this order."""

    CLICKED = 0  # a click, as soon as it happens, whether or not it has an impression
    CORRECTED = 1  # feedback or an undo that came after its impression's window closed
    JOINED = 2  # feedback of a declared kind, or any undo, while its impression's window is open
    CLOSED = 3  # an impression's window closed with these labels
    SHOWN = 4
    JOINED_EARLY = 5  # as JOINED, at the very time of its impression
    CLOSED_EARLY = 6  # closed ahead of the clock: the stream was quiet, or the journal was full
    FORGOTTEN = 7  # its user was erased while its window was open


_NEEDS_VIEW = np.isin(list(Step), [Step.CLICKED, Step.CORRECTED, Step.SHOWN])
IS_JOINED = np.isin(list(Step), [Step.JOINED, Step.JOINED_EARLY])  # by a step's kind

STEP = np.dtype(
    [
        ("at", "<i8"),
        ("serial", "<i8"),  # numbers the event; a label carries that of its impression
        ("user", "<i8"),
        ("item", "<i8"),
        ("declared", "<i8"),  # the `signature` of the kinds that its worker accepts
        ("view_row", "<i4"),  # the rows of a slate share one; a label has none
        ("features_row", "<i4"),
        *EXPOSURE.descr,  # in a SHOWN or CORRECTED step, as it was when the item was shown
        ("position", "<i4"),
        ("head", "<i4"),  # the `Head.key` of the declared kind whose label changes, or 0
        ("change", "<f4"),  # by how much that label changes
        ("total", "<f4"),  # and to what
        ("kind", "<i1"),
        ("undo", "?"),
        ("labels", "<i1", (BUILT_IN_LABELS,)),  # as a window closes; in other steps, their change
    ]
)


def signature(heads: Heads) -> int:
    """The declared kinds among these, as a Bloom filter of one word."""
    bits = {(head.key >> shift) % 63 for head in heads[len(BUILT_IN) :] for shift in (1, 8, 15, 22)}
    return sum(1 << bit for bit in bits)


def shown_without(steps: Array, head: Head) -> Array:
    """The indices of the impressions whose worker did not accept this declared kind."""
    bits = signature((*BUILT_IN, head))
    return np.flatnonzero((steps["kind"] == Step.SHOWN) & (steps["declared"] & bits != bits))


def exposure_in(steps: Array) -> Array:
    """[steps] EXPOSURE."""
    exposure = np.empty(len(steps), EXPOSURE)
    for name in EXPOSURE.names or ():
        exposure[name] = steps[name]
    return exposure


def head_columns(steps: Array, heads: Heads) -> Array:
    """For each step, the column of the declared kind that it changes, UNKNOWN_HEAD, or else 0."""
    keys = steps["head"].copy()
    columns = np.where(keys, UNKNOWN_HEAD, 0)
    for column in range(len(BUILT_IN), len(heads)):
        columns[keys == heads[column].key] = column
    return columns


class Examples(NamedTuple):
    """A batch of steps for the trainer, with the users' features that they point to."""

    steps: Array  # [steps] STEP
    views: UserFeatures
    item_names: dict[int, str]
    features: Ragged = Ragged.blank(1)  # tokens of the shown items' own features

    @staticmethod
    def none(history: int) -> "Examples":
        return Examples(np.zeros(0, STEP), UserFeatures.blank(0, history), {})

    @staticmethod
    def merged(parts: Sequence["Examples"]) -> "Examples":
        """Interleave by time. Steps at the same time keep the order of `parts`."""
        if len(parts) == 1:
            return parts[0]
        steps = concat([part.steps for part in parts])
        views, features = [part.views for part in parts], [part.features for part in parts]
        pointers = ("view_row", NO_VIEW, views), ("features_row", NO_FEATURES, features)
        for name, none, pointed in pointers:
            firsts = np.cumsum([0, *map(length, pointed[:-1])])
            shift = np.repeat(firsts, [len(part.steps) for part in parts])
            steps[name] += np.where(steps[name] == none, 0, shift).astype(np.int32)
        names: dict[int, str] = {}
        for part in parts:
            names |= part.item_names
        return Examples(take(steps, order_by(steps["at"])), concat(views), names, concat(features))

    def malformed(self) -> Array:
        """Which steps no worker can have meant: kernels would read out of bounds for them."""
        kinds, rows = self.steps["kind"], self.steps["view_row"]
        needs_view = _NEEDS_VIEW.take(kinds, mode="clip")
        fits = np.where(needs_view, (rows >= 0) & (rows < length(self.views)), rows == NO_VIEW)
        fits &= self.steps["features_row"].astype(np.uint32) < length(self.features)
        marked: Array = ~fits | (kinds < 0) | (kinds >= len(Step))
        if len(actions := np.flatnonzero(self.steps["head"] != 0)):
            own = take(self.steps, actions)
            is_change = IS_JOINED.take(own["kind"], mode="clip") | (own["kind"] == Step.CORRECTED)
            is_number = np.isfinite(own["change"]) & np.isfinite(own["total"]) & (own["total"] >= 0)
            marked[actions] |= ~(is_change & is_number)
        return marked

    def label_changes(self, heads: Heads) -> tuple[Array, Array, Array]:
        """Serials of impressions, columns and amounts. A label is the sum of its amounts."""
        steps, columns = self.steps, head_columns(self.steps, heads)
        # A closing window's own labels already reflect the undos that were joined to it.
        labels = np.where(IS_JOINED[steps["kind"]][:, None], 0, steps["labels"])
        (rows, built_in), actions = np.nonzero(labels), np.flatnonzero(columns > 0)
        return (
            steps["serial"][np.append(rows, actions)],
            np.append(built_in, columns[actions]),
            np.append(labels[rows, built_in], steps["change"][actions]),
        )

    def between(self, start: int, stop: int) -> "Examples":
        """Those steps, with only the views, names and features that they use."""
        if start == 0 and stop >= len(self.steps):
            return self
        return self.only(self.steps[start:stop].copy())

    def only(self, steps: Array) -> "Examples":
        """As `between`, for any steps that point into these examples. It rewrites them."""
        viewed = np.flatnonzero(steps["view_row"] != NO_VIEW)
        views = steps["view_row"][viewed].astype(np.int64)
        steps["view_row"][viewed], firsts = numbered(views)
        # A label, which has no view, needs no name either: its impression brought that.
        known, items = self.item_names, steps["item"][viewed].tolist()
        names = {item: known[item] for item in items if item in known}
        featured = np.flatnonzero(steps["features_row"] != NO_FEATURES)
        features = take(self.features, np.append(NO_FEATURES, steps["features_row"][featured]))
        steps["features_row"][featured] = 1 + np.arange(len(featured))
        return Examples(steps, take(self.views, views[firsts]), names, features)
