"""Which scorer serves each user, and which one answers for each published list."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from freshrank.core.serving.scorer import Scorer
from freshrank.kernels.columns import Array
from freshrank.schema.assignment import BUCKETS, CONTROL_ARM, Assignment, buckets_of
from freshrank.schema.keys import keys_of
from freshrank.state.published import CONTROL_CODE, arm_code


class ServedSplit:
    """An `Assignment` as this process can serve it. The control stands in for an arm that it can't.

    An arm is known by its `arm_code`, as in the index of published lists.
    """

    def __init__(
        self, assignment: Assignment, scorers: Mapping[str, Scorer], failing: Iterable[str] = ()
    ) -> None:
        codes = {name: arm_code(name, one.is_external) for name, one in scorers.items()}
        self.scorers = {codes[name]: one for name, one in scorers.items()}
        for name in failing:
            del codes[name]
        self._owners, names = np.full(BUCKETS, CONTROL_CODE, np.int32), assignment.owners()
        for name, code in codes.items():
            self._owners[names == name] = code
        self._codes_in_use: list[int] = np.unique(self._owners).tolist()

        promoted = self.scorers[codes.get(assignment.promoted or CONTROL_ARM, CONTROL_CODE)]
        self.default = scorers[CONTROL_ARM] if promoted.is_external else promoted  # for no user
        owning = (self.scorers[code] for code in self._codes_in_use)
        self.in_use = list(dict.fromkeys([self.default, *owning]))
        # The arms whose users need another default list than `default`'s.
        self.own_defaults = {one.arm or "": one for one in self.in_use[1:] if not one.is_external}
        self.arms = list(assignment.reserved)  # with users or not, but for the control
        self.lists_newcomers = any(
            rules.publish and rules.reads_user
            for one in self.in_use
            for rules in one.surfaces.values()
        )

    def codes(self, users: Array) -> Array:
        """That of the arm which serves each of these keys."""
        return np.asarray(self._owners[buckets_of(users)])

    def of(self, user: str) -> Scorer:
        return self.by_user([user])[0][0]

    def by_user(self, users: Sequence[str]) -> list[tuple[Scorer, Array]]:
        """Each scorer that serves some of these users, with their rows."""
        if len(self._codes_in_use) == 1:
            return [(self.scorers[self._codes_in_use[0]], np.arange(len(users)))]
        return self.by_code(self.codes(keys_of(users)))

    def by_code(self, codes: Array) -> list[tuple[Scorer, Array]]:
        """The same for lists that name these arms."""
        if len(self.scorers) == 1:
            return [(self.default, np.arange(len(codes)))]
        return [(self.named(code), np.flatnonzero(codes == code)) for code in set(codes.tolist())]

    def named(self, code: int) -> Scorer:
        """The control's, if that arm is gone."""
        return self.scorers.get(code) or self.scorers[CONTROL_CODE]
