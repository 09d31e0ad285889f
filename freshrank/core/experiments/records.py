"""The splits and tests so far, and each arm's totals: the part of measuring that is in the tally.

A test lasts while its arms keep their users and their settings. If it went on through a change of
share, each arm's rate would come from other hours than the control's, and a drift of the whole
feed would look like a difference.
"""

from collections.abc import Mapping

import msgspec

from freshrank.schema.assignment import CONTROL_ARM, Assignment, Spans, spans_of

MAX_TESTS = 4
_MAX_SPLITS = 16


class Totals(msgspec.Struct):
    """All that one arm's users have been shown, and have done."""

    impressions: int = 0
    feedback: dict[str, float] = {}


class Trial(msgspec.Struct):
    """One A/B test: whom it covers, and when."""

    slot: int  # where its counts are
    since_ms: int
    buckets: dict[str, Spans]  # by arm, the control first
    settings: dict[str, str]  # by arm, a digest
    rivals: int  # the arms that began it beside the control, which share its error rate
    until_ms: int | None = None
    ended_by: str = ""


class Records(msgspec.Struct):
    """What is known of the arms' past. A rollback leaves it as it is."""

    splits: list[Assignment] = msgspec.field(default_factory=lambda: [Assignment()])
    trials: list[Trial] = []  # the oldest first, and only the last can be running
    totals: dict[str, Totals] = {}
    is_deployed: bool = False

    def deploy(self, now_ms: int) -> bool:
        """Take from the arms what came with a warm start, since they did not serve its log's users.

        Its test ends, and its impressions are the control's. Return whether anything changed.
        """
        was_deployed, self.is_deployed = self.is_deployed, True
        if was_deployed or len(self.splits) == 1:
            return False
        if trial := self._running():
            trial.until_ms, trial.ended_by = max(now_ms, trial.since_ms), "the deployment began"
        self.splits = [Assignment(), msgspec.structs.replace(self.splits[-1], since_ms=now_ms)]
        whole = Totals()
        for own in self.totals.values():
            whole.impressions += own.impressions
            for kind, added in own.feedback.items():
                whole.feedback[kind] = whole.feedback.get(kind, 0.0) + added
        self.totals = {CONTROL_ARM: whole}
        return True

    def follow(
        self, split: Assignment, settings: Mapping[str, str], now_ms: int
    ) -> tuple[Trial, Trial | None] | None:
        """Note the split and the arms' settings. Return any test that begins, with the one whose
        counts it takes over: when an arm only drops out, the others' test goes on."""
        last, buckets = self.splits[-1], buckets_by_arm(split)
        if buckets != buckets_by_arm(last):
            now_ms = split.since_ms if split.since_ms >= last.since_ms else now_ms
            now_ms = max(now_ms, last.since_ms)
            self.splits.append(msgspec.structs.replace(split, since_ms=now_ms))
            del self.splits[:-_MAX_SPLITS]
        known = {*settings, *(name for one in self.splits for name in one.reserved)}
        self.totals = {name: own for name, own in self.totals.items() if name in known}

        digests = {name: settings.get(name, "") for name in buckets}
        rivals = [name for name in buckets if name != CONTROL_ARM]
        new = Trial(0, now_ms, buckets, digests, len(rivals))
        if old := self._running():
            restart = _why_restart(old, new, split)
            gone = [name for name in old.buckets if name not in buckets]
            if not restart and not gone:
                return None
            old.until_ms = new.since_ms = max(now_ms, old.since_ms)
            old.ended_by = restart or f"{gone[0]} stopped taking users"
            if restart:
                old = None
            else:
                new.since_ms, new.rivals = old.since_ms, old.rivals
                new.buckets = {name: own for name, own in old.buckets.items() if name in buckets}
        if len(new.buckets) < 2:
            return None
        if len(self.trials) == MAX_TESTS:
            del self.trials[0]
        new.slot = min(set(range(MAX_TESTS)) - {trial.slot for trial in self.trials})
        self.trials.append(new)
        return new, old

    def _running(self) -> Trial | None:
        return self.trials[-1] if self.trials and self.trials[-1].until_ms is None else None


def buckets_by_arm(split: Assignment) -> dict[str, Spans]:
    """Of the arms that have users, the control first."""
    owners = split.owners()
    names = sorted(set(owners), key=lambda name: (name != CONTROL_ARM, name))
    return {name: spans_of(owners == name) for name in names}


def _why_restart(old: Trial, new: Trial, split: Assignment) -> str:
    if split.promoted:
        return f"{split.promoted} was promoted"
    for name, spans in new.buckets.items():
        if name not in old.buckets:
            return f"{name} began to take users"
        if name != CONTROL_ARM and spans != old.buckets[name]:
            return f"the share of {name} changed"
        if new.settings[name] != old.settings.get(name):
            return f"the settings of {name} changed"
    return ""
