"""Decides which arm serves which users, from the arms' shares, their state and any promotion."""

import logging
from collections.abc import Collection, Mapping

import msgspec
from pydantic_core import to_jsonable_python

from freshrank.config import Settings
from freshrank.core.lineup import Lineup, ServedArm
from freshrank.core.training.roster import Roster
from freshrank.schema.assignment import CONTROL_ARM, Assignment

_OF_THE_RANKER = {"model", "wide", "deep", "dfn"}  # the fingerprint and the tables carry these
_CAUSES = {"failed": "it has failed", "held": "the gate holds it", "external": "it is external now"}
_log = logging.getLogger(__name__)


class Split:
    """Keeps `roster.assignment`. Between two calls of `decide`, that does not change."""

    def __init__(self, settings: Settings, roster: Roster) -> None:
        self._roster = roster
        self._shares = {name: arm.share for name, arm in settings.arms.items()}
        self._external = sorted(name for name, arm in settings.arms.items() if arm.external)
        self._changes = {
            name: {
                setting: to_jsonable_python(value)
                for setting, value in arm.changes.items()
                if setting not in _OF_THE_RANKER
            }
            for name, arm in settings.arms.items()
        }
        self.resume(Assignment())

    def resume(self, last: Assignment) -> None:
        """Go on from a stored split, which may have had other arms and shares."""
        self._roster.assignment, self._promoted = last, last.promoted
        self._reserved = last.with_shares(self._shares).reserved if self._shares else {}

    def promote(self, arm: str | None) -> None:
        """The next `decide` gives it all users. None returns them to the arms' shares."""
        self._roster.check_promotion(arm)
        self._promoted = arm

    def withdraw(self, faults: Mapping[str, str]) -> bool:
        """Fail the arms that a worker cannot serve, so that no user counts for an arm whose lists
        they do not get. Return whether that is news, which the next `decide` acts on."""
        roster, is_news = self._roster, False
        for name in faults.keys() & self._shares.keys():
            is_last = name == self._promoted and roster.failure(CONTROL_ARM)
            if not (is_last or roster.arms[name].serving_fault):
                roster.arms[name].serving_fault, is_news = faults[name], True
                _log.error("%s", roster.trouble(name))
        return is_news

    def contenders(self, also: str | None = None) -> set[str]:
        """The rankers that are to serve if the gate lets them. `also` is about to be promoted."""
        names = [name for name, share in self._shares.items() if share]
        ready = (name for name in (*names, self._promoted, also) if name and self._is_ready(name))
        return {key for name in ready if (key := self._roster.arms[name].ranker)}

    def decide(self, now_ms: int, withheld: Collection[str] = ()) -> list[str]:
        """Return what an operator should be told. `withheld` rankers have no weights to serve."""

        def can_serve(name: str) -> bool:
            return self._is_ready(name) and self._roster.arms[name].ranker not in withheld

        last, notices = self._roster.assignment, []
        if self._promoted and (self._promoted in self._external or not can_serve(self._promoted)):
            notices.append(self._why_not_promoted(self._promoted))
            self._promoted = None
        serving = sorted(name for name, share in self._shares.items() if share and can_serve(name))
        new = Assignment(self._reserved, serving, self._external, self._promoted, last.since_ms)
        if new != last:
            if (new.owners() != last.owners()).any():
                new = msgspec.structs.replace(new, since_ms=max(now_ms, last.since_ms))
            self._roster.assignment = new
        return notices

    def lineup(self) -> Lineup:
        """Under a promotion the others that have a share stay in it, ready for an undo."""
        roster, split, arms = self._roster, self._roster.assignment, {}
        for name in self._shares:
            if name in (*split.serving, split.promoted) and (key := roster.arms[name].ranker):
                own = None if key == roster.arms[CONTROL_ARM].ranker else key
                arms[name] = ServedArm(own, roster.rankers[key].fingerprint, self._changes[name])
        return Lineup(split, arms)

    def _is_ready(self, name: str) -> bool:
        arm = self._roster.arms.get(name)
        return arm is not None and not (arm.warm_up_left or self._roster.failure(name))

    def _why_not_promoted(self, name: str) -> str:
        if name not in self._roster.arms:
            cause = "it is no longer in the settings"
        else:
            cause = _CAUSES.get(self._roster.state(name), "it has to warm up again")
        return f"Arm {name} is no longer promoted, because {cause}."
