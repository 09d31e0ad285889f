"""Measures the `Fit` of what goes through one partition's join."""

import math
import time
from collections.abc import Hashable
from contextlib import suppress

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.fit.findings import Coverage, Fit, Joining, Naming
from freshrank.core.fit.lookalikes import SAMPLE, Lookalike, Side, lookalikes
from freshrank.core.joining.partition import Progress
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes, Candidate, Impression
from freshrank.schema.declared import Declared
from freshrank.schema.events import IMPRESSION, PROFILE, Events
from freshrank.schema.examples import Examples, Step
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue

LEAST = 30  # shown items, impressions or pieces of feedback, before live traffic is judged
_MEMORY, _FEEDBACK_MEMORY = 2000, 500  # of the same, in a whole deployment
_LOOKED_UP = 512  # of a live batch's shown items
_NEWEST = 16  # items, among which one with attributes is sought
_JUDGING_SHARE = 0.001  # of the time
# What programs print for a missing value.
_NO_IDS = keys_of(
    ["null", "NULL", "(null)", "undefined", "None", "nil", "<nil>", "nan", "NaN", "NA", "N/A"]
)


def naming_of(rows: Array, resends: int) -> Naming:
    is_event = rows["kind"] != PROFILE
    users, items = (
        int(np.count_nonzero((rows[side][is_event] == _NO_IDS[:, None]).any(0)))
        for side in ("user", "item")
    )
    return Naming(int(np.count_nonzero(is_event)), resends, users, items)


def joining_of(progress: Progress) -> Joining:
    late = progress.skipped.get("too_late", 0)
    return Joining(progress.joined, {**progress.unjoined, "too_late": late})


class Meter:
    """Counts all that it is shown, exactly. It begins where `progress` stands now."""

    def __init__(self, progress: Progress) -> None:
        self.fit = Fit()
        self._progress = progress
        self._counted, self._resends = joining_of(progress), progress.skipped.get("duplicate", 0)

    def note(self, events: Events, examples: Examples, catalogue: Catalogue) -> float:
        """After each run of the join. Return how much feedback it has given up on."""
        fit, kinds = self.fit, events.rows["kind"]
        if not fit.users.is_given and events.tokens.sizes[kinds == PROFILE].any():
            self._note_given(fit.users)
        if len(shown := np.flatnonzero(kinds == IMPRESSION)):
            self._note_items(events, shown, catalogue)
            self._note_users(events, examples)
        before, self._counted = self._counted, joining_of(self._progress)
        resends, self._resends = self._resends, self._progress.skipped.get("duplicate", 0)
        if len(kinds):
            self._note_naming(naming_of(events.rows, self._resends - resends))
        if self._counted != before:
            counts = self._counted.unjoined.items()
            added = {cause: count - before.unjoined.get(cause, 0) for cause, count in counts}
            if len(shown) - np.sum(examples.steps["kind"] == Step.SHOWN) > self._resends - resends:
                del added["too_late"]  # these are events that a warm start has learned already
            self._note_feedback(Joining(self._counted.joined - before.joined, added))
            return sum(added.values())
        return 0

    def _note_items(self, events: Events, shown: Array, catalogue: Catalogue) -> None:
        newest = catalogue.newest(_NEWEST)
        if len(described := newest[catalogue.tokens(newest).sizes > 0]):
            if not self.fit.items.is_given:
                self._note_given(self.fit.items)
            self.fit.items.given = catalogue.name(int(described[0])) or ""
        rows = self._looked_up(shown)
        keys = events.rows["item"][rows]
        # An item that has been removed since did match.
        has = (catalogue.tokens(keys).sizes > 0) | (catalogue.removed.rows(keys) >= 0)
        self._add(self.fit.items, len(shown), has.mean())
        if not has.all():
            self.fit.items.missing = events.item_names[rows[has.argmin()]]

    def _note_users(self, events: Events, examples: Examples) -> None:
        steps, views = examples.steps, examples.views
        is_shown = np.zeros(len(views.facts), bool)
        is_shown[steps["view_row"][steps["kind"] == Step.SHOWN]] = True
        if len(has := views.profile.sizes[is_shown] > 0):
            self._add(self.fit.users, len(has), has.mean())
            self._name_user(events, views.facts["user"][is_shown][~has])

    def _note_given(self, coverage: Coverage) -> None:
        coverage.is_given = True

    def _name_user(self, events: Events, missing: Array) -> None:
        if len(missing):
            self.fit.users.missing = events.user_names[(events.rows["user"] == missing[0]).argmax()]

    def _looked_up(self, shown: Array) -> Array:
        return shown

    def _add(self, coverage: Coverage, count: float, share: float) -> None:
        coverage.count += count
        coverage.described += round(count * float(share))

    def _note_feedback(self, added: Joining) -> None:
        self.fit.feedback = Joining.total([self.fit.feedback, added])

    def _note_naming(self, added: Naming) -> None:
        self.fit.naming = Naming.total([self.fit.naming, added])


class LiveMeter(Meter):
    """Follows the recent traffic of one partition among `of`, and names no user.

    It goes on from `earlier`, which it had reported before a restart.
    """

    def __init__(
        self, progress: Progress, settings: Settings, of: int = 1, earlier: Fit | None = None
    ) -> None:
        super().__init__(progress)
        self.fit = earlier or self.fit
        self._of, self._horizon_ms, self._clock = of, int(settings.horizon), progress.clock

    def report(self, found: list[Lookalike]) -> Fit:
        return msgspec.structs.replace(self.fit, lookalikes=found)

    def _note_given(self, coverage: Coverage) -> None:
        """What was shown before the first attributes came could not have had any."""
        coverage.is_given, coverage.count, coverage.described = True, 0, 0

    def _name_user(self, events: Events, missing: Array) -> None:
        """Reports and logs outlast an erasure."""

    def _looked_up(self, shown: Array) -> Array:
        if len(shown) <= _LOOKED_UP:
            return shown
        # Even steps would fall on the same places of every slate.
        return shown[np.random.default_rng(0).integers(len(shown), size=_LOOKED_UP)]

    def _add(self, coverage: Coverage, count: float, share: float) -> None:
        memory = _MEMORY / self._of
        kept = math.exp(-count / memory)
        weight = min(count, memory)
        coverage.count = kept * coverage.count + weight
        coverage.described = kept * coverage.described + weight * float(share)

    def _note_feedback(self, added: Joining) -> None:
        """Feedback is known not to join only a horizon later, and must then still be weighed
        against what did. So the past fades no faster than time passes."""
        passed_ms, self._clock = self._progress.clock - self._clock, self._progress.clock
        fading = min(added.count * self._of / _FEEDBACK_MEMORY, 2 * passed_ms / self._horizon_ms)
        kept, (joined, unjoined) = math.exp(-fading), msgspec.structs.astuple(self.fit.feedback)
        faded = Joining(kept * joined, {cause: kept * count for cause, count in unjoined.items()})
        self.fit.feedback = Joining.total([faded, added])

    def _note_naming(self, added: Naming) -> None:
        spans = added.count * self._of / _MEMORY
        faded = self.fit.naming.times(math.exp(-spans))
        self.fit.naming = Naming.total([faded, added.times(1 / max(spans, 1))])


class _Values(msgspec.Struct):
    attributes: Attributes | None = None
    context: Attributes | None = None
    items: list[str | int | Candidate] | None = None


_Recent = Attributes | Impression | bytes


class RecentValues:
    """The latest few attributes and contexts. They are read only when they are judged, which takes
    a small share of the time."""

    def __init__(self, declared: Declared, least: int = 5) -> None:
        self.found: list[Lookalike] = []  # each stands until its side has enough to judge
        self._declared, self._least = declared, least
        self._latest: dict[Side, dict[Hashable, _Recent]] = {}
        self._changed: set[Side] = set()
        self._judged: set[Side] = set()
        self._judge_after = 0.0

    def add(self, side: Side, key: Hashable, values: _Recent | None) -> None:
        """Attributes, or their message, maybe in JSON. They replace those of that key."""
        latest = self._latest.setdefault(side, {})
        latest.pop(key, None)
        if values is not None:
            latest[key] = values
        if len(latest) > SAMPLE:
            del latest[next(iter(latest))]
        self._changed.add(side)

    def lookalikes(self, *, at_once: bool = False) -> list[Lookalike]:
        if self._changed and (at_once or time.monotonic() >= self._judge_after):
            started, changed, self._changed = time.thread_time(), self._changed, set()
            for side in sorted(changed):
                if side in self._judged or len(self._latest[side]) >= self._least:
                    self._judged.add(side)
                    own = (side, "feature") if side == "context" else (side,)
                    self.found = [one for one in self.found if one.side not in own]
                    self.found += self._judge(side)
            self._judge_after = time.monotonic() + (time.thread_time() - started) / _JUDGING_SHARE
        return self.found

    def _judge(self, side: Side) -> list[Lookalike]:
        records, features = list[Attributes](), list[Attributes]()
        for one in self._latest[side].values():
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                read = msgspec.json.decode(one, type=_Values) if isinstance(one, bytes) else one
                if isinstance(read, dict):
                    records.append(read)
                elif isinstance(read, _Values) and side != "context":
                    records.append(read.attributes or {})
                else:
                    records.append(read.context or {})
                    features += (x.features or {} for x in read.items or () if type(x) is Candidate)
        found = lookalikes(side, records, self._declared)
        found += lookalikes("feature", features[:: len(features) // SAMPLE + 1], self._declared)
        # Users' values may be personal.
        return found if side == "item" else [Lookalike(x.side, x.field, x.shape) for x in found]
