"""Serves each user from their arm. Both shells make every list and answer through it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.arm_scorers import ArmFailedError, ExternalScorer, GuardedScorer
from freshrank.core.serving.list_request import DEFAULT, ListRequest
from freshrank.core.serving.request_handler import RequestHandler
from freshrank.core.serving.scorer import Scorer
from freshrank.core.serving.served_split import ServedSplit
from freshrank.kernels.columns import take
from freshrank.messages import Ranking
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.schema.queries import AboutUser, Answer, FindSimilar, SimilarItems
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_Result = TypeVar("_Result")


class Arms:
    """A scorer for each arm that has users, in step with the bundle's assignment.

    All share the control's candidate sources and item views. Without arms there is only the
    control, and nothing names it. Whoever changes the bundle's arms must then call `follow`.
    """

    split: ServedSplit  # another object whenever a user's arm, or an arm's settings, have changed

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._bundle, self._catalogue = bundle, catalogue
        self._control = Scorer(bundle.settings, bundle, catalogue)
        self._scorers: dict[str, Scorer] = {}
        self._guarded: dict[str, GuardedScorer] = {}
        self._made_from: dict[str, ModelBundle] = {}
        self._lacking: list[str] = []
        self._followed: object = None
        self._split_for: object = None
        self.follow()

    @property
    def knows_items(self) -> bool:
        return self._control.knows_items

    @property
    def faults(self) -> dict[str, str]:
        """Why the control stands in for each arm that it does. The trainer must be told."""
        lacking = "a worker cannot build it; give every worker the trainer's [arms.{}] and its code"
        return {name: lacking.format(name) for name in self._lacking} | {
            name: f"its ranker {one.fault} when it serves; the log of that process has more"
            for name, one in self._guarded.items()
            if one.fault
        }

    @property
    def stalls(self) -> list[str]:
        """A sentence for each arm, source of candidates and rule that is failing."""
        first, *others = self.split.in_use
        shared = first.stalls
        return [
            *(f"The control stands in for arm {name}: {why}." for name, why in self.faults.items()),
            *shared,
            *(
                f"In the arm {one.arm}: {stall}"
                for one in others
                for stall in one.stalls
                if stall not in shared
            ),
        ]

    def follow(self) -> None:
        """Notice a new assignment, an arm's new settings, and a ranker's failure."""
        bundle, assignment = self._bundle, self._bundle.assignment
        if (found := (assignment, bundle.arms.copy())) != self._followed:
            self._followed = found
            self._make_scorers()
        failing = [name for name, one in self._guarded.items() if one.fault]
        if (state := (assignment, self._scorers, failing)) != self._split_for:
            self._split_for, self.split = state, ServedSplit(*state)

    def catch_up(self) -> None:
        """Do now what the first list after a change to the model would have to."""
        for scorer in self.split.in_use:
            scorer.catch_up()

    def drop_pools(self) -> None:
        """The first passes then miss no change, like those of a process that has just started."""
        self._control.drop_pools()

    def rank(
        self, users: Sequence[str], serving: ServingFeatures, request: ListRequest = DEFAULT
    ) -> list[Ranking]:
        def rank(split: ServedSplit) -> list[Ranking]:
            if len(groups := split.by_user(users)) == 1:
                return groups[0][0].rank(users, serving, request)
            made: dict[int, Ranking] = {}
            for scorer, rows in groups:
                own = scorer.rank([users[row] for row in rows], take(serving, rows), request)
                made.update(zip(rows.tolist(), own, strict=True))
            return [made[row] for row in range(len(users))]

        return self._despite_failures(rank)

    def default_list(
        self, now_ms: int, request: ListRequest = DEFAULT, arm: str | None = None
    ) -> Ranking:
        """For that arm's users who have no list or, with None, for a user whose arm is unknown."""

        def make(split: ServedSplit) -> Ranking:
            return split.own_defaults.get(arm or "", split.default).default_list(now_ms, request)

        return self._despite_failures(make)

    def answer(
        self, question: AboutUser, serving: ServingFeatures, *, explain: bool = False
    ) -> Answer:
        """`serving` has one row."""

        def answer(split: ServedSplit) -> Answer:
            scorer = split.of(str(question.user))
            found = self._handler(scorer).answer(question, serving, explain=explain)
            return msgspec.structs.replace(found, arm=scorer.arm) if scorer.arm else found

        return self._despite_failures(answer)

    def similar(self, question: FindSimilar, now_ms: int) -> SimilarItems:
        scorer = self.split.default
        found = self._handler(scorer).similar(question, now_ms)
        return msgspec.structs.replace(found, arm=scorer.arm)

    def _despite_failures(self, work: Callable[[ServedSplit], _Result]) -> _Result:
        """Each failure takes one arm out of the split, and the control has no guard."""
        while True:
            with suppress(ArmFailedError):
                return work(self.split)

    def _handler(self, scorer: Scorer) -> RequestHandler:
        bundle = self._made_from.get(scorer.arm or CONTROL_ARM, self._bundle)
        return RequestHandler(bundle, self._catalogue, scorer)

    def _make_scorers(self) -> None:
        assignment, control = self._bundle.assignment, self._control
        names = dict.fromkeys(filter(None, [*assignment.serving, assignment.promoted]))
        names.pop(CONTROL_ARM, None)
        scorers: dict[str, Scorer] = {CONTROL_ARM: control}
        made_from, guarded, lacking = {}, {}, []
        for name in names:
            known = self._scorers.get(name)
            if name in assignment.external:
                if not isinstance(known, ExternalScorer):
                    settings = self._bundle.settings
                    known = ExternalScorer(settings, self._bundle, self._catalogue, control)
                scorers[name] = known
            elif bundle := self._bundle.arms.get(name):
                is_known = bundle is self._made_from.get(name)
                guarded[name] = self._guarded[name] if is_known else self._guard(bundle)
                scorers[name], made_from[name] = guarded[name], bundle
            else:
                lacking.append(name)
        for name, scorer in scorers.items():
            scorer.arm = name if assignment.reserved else None
        self._scorers, self._guarded = scorers, guarded
        self._made_from, self._lacking = made_from, lacking

    def _guard(self, bundle: ModelBundle) -> GuardedScorer:
        """It has this process's surfaces, whichever the trainer has."""
        own, local = bundle.settings, self._bundle.settings
        surfaces = {name: own.surfaces.get(name, one) for name, one in local.surfaces.items()}
        settings = own.model_copy(update={"surfaces": surfaces})
        return GuardedScorer(settings, bundle, self._catalogue, self._control, self.follow)
