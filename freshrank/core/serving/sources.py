"""The public interface of one's own source of candidates. It needs neither torch nor Numba."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class CandidateRequest:
    """A user whose list is being made, as a `CandidateSource` is told of them.

    Each history is the newest first and at most `history` long. It leaves out any item that is
    neither listed nor yet known to the model, since users' records do not keep items' ids.
    """

    user: str
    count: int
    """The most items that will be read. It allows for those that this user cannot be shown."""
    clicks: tuple[str, ...] = ()
    dislikes: tuple[str, ...] = ()
    unclicks: tuple[str, ...] = ()
    """Items that were shown and not clicked."""


class CandidateSource(ABC):
    """The base class of a source of candidates, which `[candidate_sources.NAME]` switches on.

    The class is called with that table's `options` as keywords. The ranker orders its items with
    all the others, and those that are disliked, removed, unknown or against a rule are left out.

    >>> import freshrank
    >>> class NextEpisode(freshrank.CandidateSource):
    ...     def candidates(self, request):
    ...         return [int(episode) + 1 for episode in request.clicks]
    >>> NextEpisode().candidates(freshrank.CandidateRequest("ann", 40, clicks=("7", "21")))
    [8, 22]
    """

    @abstractmethod
    def candidates(self, request: CandidateRequest) -> Iterable[str | int]:
        """Item ids, the best first. Other lists wait meanwhile, so it should take about 1 ms."""
