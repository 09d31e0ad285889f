"""The calls by which a `Learner` is asked about a user or an item."""

from collections.abc import Iterable
from threading import RLock
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.core.serving.similarity import item_vectors
from freshrank.embedded.shell import Embedded
from freshrank.errors import FreshrankError
from freshrank.messages import Ranking, ScoredItem
from freshrank.schema import calls
from freshrank.schema.calls import Attributes, Entry, Id
from freshrank.schema.queries import (
    DEFAULT_SIMILAR,
    FindSimilar,
    Inspect,
    Question,
    Rank,
    Ranked,
    Recommend,
    SimilarItems,
    UserState,
)

_Kind = TypeVar("_Kind", bound=msgspec.Struct)


class Similar(NamedTuple):
    """An item that is like another, and how much: 1 at most."""

    item: str
    similarity: float


class ItemVectors(NamedTuple):
    """What the retrieval model has learned of each item: `vectors` is [items, size]."""

    items: list[str]
    vectors: NDArray[np.float32]


class QuestionCalls(calls.EventCalls):
    """Adds a method for each question. Each answers as of the clock, and learns nothing."""

    _shell: Embedded | None  # None once it is closed
    _lock: RLock

    @property
    def shell(self) -> Embedded:
        """The parts, for freshrank's own commands. They may change in any release."""
        if self._shell is None:
            raise FreshrankError("this Learner is closed; make another, or load a saved one")
        return self._shell

    def recommend(
        self,
        user: Id,
        k: int | None = None,
        *,
        surface: str | None = None,
        context: Attributes | None = None,
        anchor: Id | None = None,
        where: str | None = None,
        exclude: Iterable[Id | ScoredItem] | None = None,
        explain: bool = False,
    ) -> Ranking:
        """A list for this user, known or not, made as of the clock, as `POST /recommend` makes it.

        `where` is one more rule, beside the surface's. With an `anchor`, the list is of items that
        are related to that one. For a next page, put all that you have served in `exclude`.

        >>> with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...     learner.item("a", {"author": "kim"})
        ...     learner.item("b", {"author": "lee"})
        ...     [one.item for one in learner.recommend("ann", where="item.author = 'kim'").items]
        ['a']
        """
        entries = calls.as_list(() if exclude is None else exclude)
        served = [one.item if isinstance(one, ScoredItem) else one for one in entries]
        options = {"surface": surface, "context": context, "anchor": anchor, "where": where}
        question = _question(Recommend, user=user, k=k, exclude=served, **options)
        answer = self._answer(question, Ranked, explain=explain)
        made = answer.user, answer.items, answer.model_version, answer.as_of or 0
        return Ranking(*made, answer.arm, answer.external)

    def published(self, user: Id, surface: str = DEFAULT_SURFACE) -> Ranking | None:
        """The list that would now wait for this user on the surface's topic.

        A user who has none gets their arm's default list, whose `user` is empty, or None while no
        item is known. An external arm's user gets a marker. Lists are kept from the first call on.

        >>> with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...     learner.impression("ann", ["a", "b"], ts=0)
        ...     learner.dislike("ann", "a", ts=1)
        ...     learner.advance()
        ...     [one.item for one in learner.published("ann").items], learner.published("bob").user
        (['b'], '')
        """
        name = str(_question(Inspect, user=user).user)
        with self._lock:
            return self.shell.published(name, surface)

    def rank(
        self,
        user: Id,
        items: Iterable[Entry],
        *,
        surface: str | None = None,
        context: Attributes | None = None,
        explain: bool = False,
    ) -> Ranked:
        """These items for this user, the best first, as `POST /rank` answers.

        An item may be `{"item": "a", "features": {...}}`. Those that are disliked or removed, or
        break a rule of the surface, go to `dropped`. Without `context`, the user's latest is used.
        `explain` gives each entry its `explanation`.

        >>> with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...     learner.remove_item("b")
        ...     learner.rank("ann", ["a", "b"]).dropped
        [Dropped(item='b', reason='removed')]
        """
        entries = calls.as_list(items)
        question = _question(Rank, user=user, items=entries, context=context, surface=surface)
        return self._answer(question, Ranked, explain=explain)

    def inspect(self, user: Id) -> UserState:
        """What the models see of this user: their latest clicks, dislikes and unclicks."""
        return self._answer(_question(Inspect, user=user), UserState)

    def arm(self, user: Id) -> str:
        """The name of any user's arm, known or not. Without arms it is `control`."""
        name = str(_question(Inspect, user=user).user)
        with self._lock:
            return self.shell.trainer.bundle.assignment.arm_of(name)

    def similar(
        self,
        item: Id,
        k: int = DEFAULT_SIMILAR,
        *,
        surface: str | None = None,
        where: str | None = None,
    ) -> list[Similar]:
        """Up to `k` items that are most like this one, the nearest first; none for an unknown one.

        They keep the surface's rules and `where`, as in `GET /items/{id}/similar`.

        >>> with Learner(model="ftrl", learned_retrieval=False) as learner:
        ...     for n in range(20):
        ...         learner.click(n, "tea", ts=1000 * n)
        ...         learner.click(n, "milk", ts=1000 * n + 1)
        ...     learner.drain()
        ...     [similar.item for similar in learner.similar("tea")]
        ['milk']
        """
        question = _question(FindSimilar, item=item, k=k, surface=surface, where=where)
        found = self._answer(question, SimilarItems).items
        return [Similar(one.item, one.similarity) for one in found]

    def item_vectors(self) -> ItemVectors:
        """A copy of the vector of each item that the retrieval model has learned."""
        with self._lock:
            return ItemVectors(*item_vectors(self.shell.trainer.bundle, self.shell.catalogue))

    def _answer(self, question: Question, kind: type[_Kind], *, explain: bool = False) -> _Kind:
        with self._lock:
            if isinstance(question, Rank | Recommend):
                self._check_values("context", question.context)
            answer = self.shell.answer(question, explain=explain)
        assert isinstance(answer, kind)
        return answer


def _question(kind: type[_Kind], **fields: object) -> _Kind:
    return calls.well_formed(kind, fields, "request")[0]
