"""Where the join's kernel writes its steps, views and skip counts."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record
from freshrank.kernels.jit import inlined
from freshrank.schema.examples import BUILT_IN_LABELS, NO_FEATURES, STEP
from freshrank.schema.features import UserFeatures
from freshrank.state.users import sequences
from freshrank.state.users.record import User

SKIP_REASONS = (
    "duplicate",
    "too_late",
    "no_impression",
    "already_labelled",
    "undone",
    "nothing_to_undo",
)
DUPLICATE, TOO_LATE, NO_IMPRESSION, ALREADY_LABELLED, ALREADY_UNDONE, NOTHING_TO_UNDO = range(6)
# Why feedback was skipped as `no_impression`.
UNJOINED_CAUSES = ("user_not_shown", "item_not_shown", "other_impression", "other_time")
USER_NOT_SHOWN, ITEM_NOT_SHOWN, OTHER_IMPRESSION, OTHER_TIME = range(4)
_COUNTS = np.dtype(
    [
        ("steps", "<i8"),
        ("views", "<i8"),
        ("features", "<i8"),
        ("skipped", "<i8", (len(SKIP_REASONS),)),
        ("joined", "<i8"),
        ("unjoined", "<i8", (len(UNJOINED_CAUSES),)),
    ]
)


class Timing(NamedTuple):
    """The times by which one run of the join goes."""

    window_ms: int
    horizon_ms: int
    clock: int  # every event up to this time is in the batch or before it
    quiet_ms: int  # wall time with no event, which closes windows but does not move the clock


class Outbox(NamedTuple):
    """The output of one run of the join, of which `counts` says how much is filled."""

    timing: Timing
    counts: Array  # one row
    steps: Array  # [room] STEP
    views: UserFeatures
    features: Ragged  # as in `Examples`; its count leaves out the empty first row
    clicks_ago: Array  # for each view, as `sequences.write_view` returned it
    owners: Array  # for each view, its user's number in the batch
    hidden: Array  # from the next view

    @staticmethod
    def with_room(
        timing: Timing, steps: int, views: int, features: int, history_length: int
    ) -> "Outbox":
        """Nothing checks these bounds while the kernel writes. `features` counts tokens."""
        return Outbox(
            timing,
            np.zeros(1, _COUNTS),
            np.empty(steps, STEP),
            sequences.room_for_views(views, history_length),
            Ragged(np.zeros(views + 2, np.int64), np.empty(features, np.int64)),
            np.empty(views, np.int64),
            np.empty(views, np.int64),
            sequences.nothing_hidden(),
        )

    def filled_features(self) -> Ragged:
        starts = self.features.starts[: self.counts[0]["features"] + 2]
        return Ragged(starts, self.features.values[: starts[-1]].copy())


@inlined
def add_view(user: User, ts: int, context: Array, out: Outbox) -> int:
    row: int = out.counts[0].views
    out.counts[0].views += 1
    out.clicks_ago[row] = sequences.write_view(user, ts, context, out.hidden, out.views, row)
    return row


@inlined
def add_step(
    user: User, out: Outbox, kind: int, at: int, serial: int, entry: Record, view: int
) -> int:
    index: int = out.counts[0].steps
    out.counts[0].steps += 1
    step = out.steps[index]
    step.kind, step.at, step.serial, step.view_row = kind, at, serial, view
    step.user, step.item, step.position = user.head[0].user, entry.item, entry.position
    step.declared = step.head = step.change = step.total = step.undo = 0
    step.features_row, step.shown, step.since_shown_s, step.since_clicked_s = NO_FEATURES, 0, -1, -1
    for label in range(BUILT_IN_LABELS):
        step.labels[label] = 0
    return index


@inlined
def add_features(step: Record, tokens: Array, out: Outbox) -> None:
    if len(tokens):
        out.counts[0].features += 1
        step.features_row = out.counts[0].features
        sequences.write_row(out.features, step.features_row, tokens)


@inlined
def skip(out: Outbox, reason: int) -> None:
    out.counts[0].skipped[reason] += 1
