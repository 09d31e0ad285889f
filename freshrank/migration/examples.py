"""Messages on `examples` as format 1 wrote them, made today's."""

import numpy as np

from freshrank.schema.examples import NO_VIEW, STEP, Step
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
    """Its views are as they were. Its steps declare no kind, as its worker knew none."""
    columns = message["columns"]
    old = np.frombuffer(columns["steps"], _STEP_1)
    steps = np.zeros(len(old), STEP)
    for name in _STEP_1.names or ():
        steps[name] = old[name]
    steps["kind"] = _STEP_KINDS_1[old["kind"]]
    viewed = old["view_row"] != NO_VIEW
    users = np.frombuffer(columns["views.facts"], _USER_STATS_1)["user"]
    steps["user"][viewed] = users[old["view_row"][viewed]]
    return message | {"columns": columns | {"steps": steps.tobytes()}}
