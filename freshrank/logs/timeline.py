"""The events that a flat log stands for, in the order in which they happen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshrank.events import CLICK, DISLIKE, IMPRESSION
from freshrank.logs.flat import FlatLog


class Timeline(NamedTuple):
    ts: NDArray[np.int64]
    kind: NDArray[np.int64]
    row: NDArray[np.int64]  # of the log


def timeline(log: FlatLog, feedback_delay_ms: int) -> Timeline:
    """Each row is an impression; its click and its dislike follow after the delay."""
    rows = {
        CLICK: np.flatnonzero(log.rows["click"].to_numpy()),
        DISLIKE: np.flatnonzero(log.rows["dislike"].to_numpy()),
        IMPRESSION: np.arange(log.rows.height),
    }
    row = np.concatenate(list(rows.values()))
    kind = np.repeat(list(rows), [len(each) for each in rows.values()])
    ts = log.rows["ts"].to_numpy()[row] + np.where(kind == IMPRESSION, 0, feedback_delay_ms)
    order = np.argsort(ts, kind="stable")
    return Timeline(ts[order], kind[order], row[order])
