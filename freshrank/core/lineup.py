"""What a version says of the arms: the split of the users, and how to serve each arm in it."""

from typing import Any

import msgspec

from freshrank.core.fingerprint import Fingerprint
from freshrank.schema.assignment import Assignment

ARMS = "arms."  # begins the names of the tables of all rankers but the control's


def prefix_of(key: str | None) -> str:
    """What comes before `model.` in the names of a ranker's tables. None is the control's."""
    return f"{ARMS}{key}." if key else ""


class ServedArm(msgspec.Struct, frozen=True):
    """All that a worker needs for an arm, whatever its own settings say of it."""

    ranker: str | None  # its key, or None for the control's
    fingerprint: Fingerprint
    changes: dict[str, Any]  # to the objective and the rules


class Lineup(msgspec.Struct, frozen=True):
    """The arms of one version. A shadow is not among them, and so costs the workers nothing."""

    assignment: Assignment = Assignment()
    arms: dict[str, ServedArm] = {}  # but the control and external ones

    def rankers(self) -> set[str]:
        return {arm.ranker for arm in self.arms.values() if arm.ranker}

    def changes_an_arm_of(self, last: "Lineup") -> bool:
        return any(last.arms.get(name, arm) != arm for name, arm in self.arms.items())
