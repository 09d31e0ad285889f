"""Calibration of what was served: the `p_click` of a list's first entry against its clicks."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from freshrank.core.serving.served_clicks import ServedClicks
from freshrank.messages import DAY_MS, ScoredItem
from freshrank.schema.events import BEGINNING
from freshrank.schema.examples import Examples, Step
from freshrank.schema.heads import CLICK_HEAD
from freshrank.schema.keys import key_of

# These three are shared out among the partitions.
_MAX_USERS = 4096
_MAX_IMPRESSIONS = 32_768  # open ones, and as many closed ones that a late click may correct
_MEMORY_CLICKS = 1000

# Before an impression is applied, it and its clicks have brought new lists on every surface.
_LISTS_OF_A_USER = 32
_IDLE_MS = 7 * DAY_MS
_LABELLING = np.isin(list(Step), [Step.CLOSED, Step.CLOSED_EARLY, Step.CORRECTED, Step.FORGOTTEN])


class ServedList(Protocol):
    """A published list, or the answer to a request."""

    @property
    def user(self) -> str: ...
    @property
    def items(self) -> Sequence[ScoredItem]: ...
    @property
    def as_of(self) -> int | None: ...
    @property
    def external(self) -> bool: ...


class _First(NamedTuple):
    item: int
    as_of: int
    p_click: float
    served_ms: int


class ServedCalibration:
    """Follows the first entry of the lists that one partition's users are served, to its label.

    The trainer's calibration cannot stand in for this. It pools all positions, and predicts afresh
    at each impression, so it misses a list that has gone stale or is wrong only at the top.

    Past a bound it follows a sample of the users, chosen by key. Keeping the latest users instead
    would lose the very lists that wait longest.
    """

    def __init__(self, partitions: int = 1) -> None:
        self.clicks = ServedClicks()
        self._max_users = max(_MAX_USERS // partitions, 8)
        self._max_impressions = _MAX_IMPRESSIONS // partitions
        self._memory = _MEMORY_CLICKS / partitions
        self._firsts: dict[int, deque[_First]] = {}  # by user, the latest first
        self._sample_mask = 0  # users are followed if their key has none of these bits
        self._open: dict[int, float] = {}  # by the impression's serial, the p_click served
        self._closed: OrderedDict[int, None] = OrderedDict()
        self._clock = BEGINNING

    def note(self, lists: Iterable[ServedList]) -> None:
        """These have been published, or given as answers."""
        for served in lists:
            user = key_of(served.user)
            if served.external:  # what they see next is not from an earlier list of ours
                self._firsts.pop(user, None)
            if not served.items or user & self._sample_mask:
                continue
            entry, as_of = served.items[0], BEGINNING if served.as_of is None else served.as_of
            first = _First(key_of(entry.item), as_of, entry.p_click, self._clock)
            own = self._firsts.setdefault(user, deque(maxlen=_LISTS_OF_A_USER))
            if own and own[0][:2] == first[:2]:
                own.popleft()
            own.appendleft(first)
            if len(self._firsts) > self._max_users:
                self._thin_out()

    def observe(self, examples: Examples) -> None:
        """Match the join's impressions to the lists, and count their labels."""
        steps = examples.steps
        if not len(steps):
            return
        self._clock = int(steps["at"][-1])
        if not (self._firsts or self._open):
            return
        # An item that is shown alone, with no position, counts as first.
        own = steps[(steps["position"] <= 0) & (steps["user"] & self._sample_mask == 0)]
        shown, labelled = own[own["kind"] == Step.SHOWN], own[_LABELLING[own["kind"]]]
        times = examples.views.facts["ts"][shown["view_row"]]
        for row in np.c_[shown["serial"], shown["user"], shown["item"], times].tolist():
            self._match(*row)
        clicks = labelled["labels"][:, CLICK_HEAD]
        for row in np.c_[labelled["serial"], labelled["kind"], clicks].tolist():
            self._count(*row)

    def forget(self, users: Iterable[str]) -> None:
        for user in users:
            self._firsts.pop(key_of(user), None)

    def _match(self, serial: int, user: int, item: int, ts: int) -> None:
        for first in self._firsts.get(user, ()):
            # A list that already reflects the impression cannot be the one that was shown.
            if first.item == item and first.as_of < ts:
                if len(self._open) < self._max_impressions:
                    self._open[serial] = first.p_click
                return

    def _count(self, serial: int, kind: int, click: int) -> None:
        predicted, observed = self.clicks
        if kind == Step.CORRECTED:
            if serial in self._closed:
                self.clicks = ServedClicks(predicted, max(observed + click, 0))
        elif (p_click := self._open.pop(serial, None)) is not None and kind != Step.FORGOTTEN:
            kept = math.exp(-(p_click + click) / 2 / self._memory)
            self.clicks = ServedClicks(kept * predicted + p_click, kept * observed + click)
            self._closed[serial] = None
            if len(self._closed) > self._max_impressions:
                self._closed.popitem(last=False)

    def _thin_out(self) -> None:
        since = self._clock - _IDLE_MS
        kept = {user: own for user, own in self._firsts.items() if own[0].served_ms >= since}
        while len(kept) > self._max_users * 3 // 4:
            self._sample_mask = 2 * self._sample_mask + 1
            self._open.clear()  # the labels of the users who leave would never be read
            kept = {user: own for user, own in kept.items() if not user & self._sample_mask}
        self._firsts = kept
