"""Messages on `examples` as format 1 wrote them, made today's."""

import numpy as np

from freshrank.schema.examples import NO_VIEW, STEP, Step
from freshrank.schema.features import CLICKS
from freshrank.schema.formats import Fields

_STEP_1 = np.dtype(
    [
        ("at", "<i8"),
        ("serial", "<i8"),
        ("item", "<i8"),
        ("view_row", "<i4"),
        ("position", "<i4"),
        ("kind", "<i4"),
        ("labels", "<i2", (2,)),
    ]
)
_STEP_KINDS_1 = np.array(
    [Step.CLICKED, Step.CORRECTED, Step.CLOSED, Step.SHOWN, Step.CLOSED_EARLY, Step.FORGOTTEN]
)
_USER_STATS_1 = np.dtype({"names": ["user"], "formats": ["<i8"], "itemsize": 64})


def upgrade_examples(message: Fields) -> Fields:
    """Its views are as they were. Its steps declare no kind, as its worker knew none.

    What a step's user had seen of its item is taken from the sequences in its view.
    """
    columns = message["columns"]
    old = np.frombuffer(columns["steps"], _STEP_1)
    steps = np.zeros(len(old), STEP)
    for name in _STEP_1.names or ():
        steps[name] = old[name]
    steps["kind"] = _STEP_KINDS_1[old["kind"]]
    viewed = old["view_row"] != NO_VIEW
    users = np.frombuffer(columns["views.facts"], _USER_STATS_1)["user"]
    steps["user"][viewed] = users[old["view_row"][viewed]]
    steps["since_shown_s"] = steps["since_clicked_s"] = -1
    shape = len(users), 3, message["history"]
    history = np.frombuffer(columns["views.history"], np.int64).reshape(shape)
    ages_s = np.frombuffer(columns["views.ages_s"], np.float32).reshape(shape)
    rows = old["view_row"][viewed]
    is_own = history[rows] == old["item"][viewed, None, None]
    since_s = np.where(is_own, ages_s[rows], np.inf).min(2, initial=np.inf)
    steps["shown"][viewed] = is_own.sum((1, 2))
    for name, own in ("since_shown_s", since_s.min(1)), ("since_clicked_s", since_s[:, CLICKS]):
        steps[name][viewed] = np.where(np.isinf(own), -1, own)
    added = {"steps": steps.tobytes(), "features.starts": bytes(16), "features.values": b""}
    return message | {"columns": columns | added}
