"""The state of each arm and of its ranker, as checkpoints and the trainer's report hold it."""

from typing import Literal

import msgspec

from freshrank.core.fingerprint import Fingerprint
from freshrank.core.training.progress import Tally
from freshrank.errors import FreshrankError
from freshrank.schema.assignment import CONTROL_ARM, Assignment

ArmState = Literal["shadow", "warming", "serving", "external", "promoted", "failed", "held"]


class RankerRecord(msgspec.Struct):
    """One ranker, which all arms with its model settings share."""

    fingerprint: Fingerprint
    learned: int = 0  # impressions
    tally: Tally = msgspec.field(default_factory=Tally)  # only its losses and calibration
    held: bool = False  # by the gate
    failure: str = ""  # why it has stopped learning

    @property
    def is_sound(self) -> bool:
        return not (self.held or self.failure)


class ArmRecord(msgspec.Struct):
    """One arm."""

    ranker: str | None  # its key; an external arm has none
    share: float  # as it is set; the control has what the others leave
    warm_up_left: int = 0  # impressions
    digest: str = ""  # of its settings
    serving_fault: str = ""  # why a worker could not serve it; its ranker goes on learning


class Roster(msgspec.Struct):
    """All arms, the control first. It is empty if none are set."""

    arms: dict[str, ArmRecord] = {}
    rankers: dict[str, RankerRecord] = {}  # by `ranker_key`
    assignment: Assignment = Assignment()

    def ranker(self, arm: str) -> RankerRecord | None:
        key = self.arms[arm].ranker
        return self.rankers[key] if key else None

    def failure(self, arm: str) -> str:
        """Why it may serve nobody until the trainer restarts, if that is so."""
        ranker = self.ranker(arm)
        return (ranker.failure or self.arms[arm].serving_fault) if ranker else ""

    def state(self, arm: str) -> ArmState:
        if not (ranker := self.ranker(arm)):
            return "external"
        if self.failure(arm):
            return "failed"
        if ranker.held:
            return "held"
        if arm == self.assignment.promoted:
            return "promoted"
        if self.arms[arm].warm_up_left:
            return "warming"
        has_users = arm == CONTROL_ARM or arm in self.assignment.serving
        return "serving" if has_users and not self.assignment.promoted else "shadow"

    def trouble(self, arm: str) -> str:
        """Why it is failed or held, as a sentence. Otherwise it is empty."""
        if failure := self.failure(arm):
            return (
                f"Arm {arm} has failed and serves nobody: {failure}. It is tried again when the "
                "trainer restarts."
            )
        if self.state(arm) != "held":
            return ""
        split = self.assignment
        is_served = arm in (CONTROL_ARM, split.promoted, *split.serving)
        outcome = "its last good weights stay" if is_served else "it takes no users"
        return f"The gate holds arm {arm}, whose ranker predicts badly, so {outcome}."

    def troubles(self) -> list[str]:
        return list(filter(None, map(self.trouble, self.arms)))

    def check_promotion(self, arm: str | None) -> None:
        """Raise unless that arm can take all users now. None stands for an undo."""
        if arm is None:
            if not self.assignment.promoted:
                raise FreshrankError("no arm is promoted")
            if self.arms and (failure := self.failure(CONTROL_ARM)):
                raise FreshrankError(f"the control has failed: {failure}")
        elif arm not in self.arms:
            known = f"there is {', '.join(self.arms)}" if self.arms else "it has no [arms.NAME]"
            raise FreshrankError(f"the trainer knows no arm called {arm!r}; {known}")
        elif not (ranker := self.ranker(arm)):
            raise FreshrankError(f"arm {arm} is external, so freshrank has no model for it")
        elif failure := self.failure(arm):
            raise FreshrankError(f"arm {arm} has failed: {failure}")
        elif ranker.held:
            raise FreshrankError(f"the gate holds arm {arm}, whose ranker predicts badly")
        elif left := self.arms[arm].warm_up_left:
            raise FreshrankError(f"arm {arm} is warming up, with {left:,} labels still to learn")

    def names_of(self, key: str) -> list[str]:
        return [name for name, arm in self.arms.items() if arm.ranker == key]

    def sound_rankers(self) -> list[str]:
        return [key for key, ranker in self.rankers.items() if ranker.is_sound]

    def is_warm(self, key: str) -> bool:
        """Whether any arm may serve with that ranker."""
        return any(arm.ranker == key and not arm.warm_up_left for arm in self.arms.values())
