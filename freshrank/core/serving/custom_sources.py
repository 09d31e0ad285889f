"""Runs a team's own `CandidateSource`: ids become keys, and its faults cost only its candidates."""

import logging
import pkgutil
from collections.abc import Iterable
from itertools import islice

import numpy as np

from freshrank.config.candidates import SourceOptions, held_for
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.sources import CandidateRequest, CandidateSource
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS
from freshrank.schema.keys import keys_of

PATIENCE = 100  # requests in a row, before a source counts as mended or as useless
_DEEPEST_UNDER_A_RULE = 20  # times what is usually read from a source

_log = logging.getLogger(__name__)


class CustomSource:
    """One `[candidate_sources.NAME]`. `options` must come from local settings, never from Kafka."""

    def __init__(self, name: str, options: SourceOptions) -> None:
        self.share = options.share
        self._title = f"candidate_sources.{name} ({options.source})"
        self._source = self._build(options)
        self._failures = self._useless = 0
        self._fault, self._since_fault = "", PATIENCE

    @property
    def trouble(self) -> str | None:
        """A sentence for `status`. It goes to Kafka, so the error's own text stays in the log."""
        if self._since_fault < PATIENCE:
            return (
                f"{self._title} fails with {self._fault}, and those lists are made without it; "
                "the log has the traceback."
            )
        if self._useless >= PATIENCE:
            return f"{self._title} offers only removed or unknown items; list its items in `items`."
        return None

    def keys(self, query: Query, count: int) -> Array:
        """Its share of `count` is asked for. An item that a user's view lacks becomes 0."""
        counts, eligible = held_for(self.share, count) + query.excluded.sizes, query.eligible
        # A rule that few items pass would otherwise leave nothing of the share.
        for view, rows in query.groups:
            deeper = min(len(eligible) // max(len(view), 1), _DEEPEST_UNDER_A_RULE)
            counts[rows] += held_for(self.share, count) * max(deeper - 1, 0)
        found = np.zeros((len(counts), counts.max(initial=0)), np.int64)
        for row, (user, history) in enumerate(zip(query.users, query.views.history, strict=True)):
            if not user:  # the default list is nobody's
                continue
            clicks, dislikes, unclicks = (
                tuple(filter(None, eligible.names(history[sequence][history[sequence] != 0])))
                for sequence in (CLICKS, DISLIKES, UNCLICKS)
            )
            keys = self._ask(CandidateRequest(user, int(counts[row]), clicks, dislikes, unclicks))
            if len(keys):
                found[row, : len(keys)] = keys
                self._useless = 0 if eligible.holds(keys).any() else self._useless + 1
        return query.only_held(found)

    def _ask(self, request: CandidateRequest) -> Array:
        try:
            keys = keys_of(_ids(self._source.candidates(request), request.count))
        except Exception as error:
            self._failures += 1
            self._fault, self._since_fault = type(error).__name__, 0
            if self._failures.bit_count() == 1:  # ever more rarely, since every list may fail
                _log.exception("%s has failed for %d of the lists.", self._title, self._failures)
            return np.zeros(0, np.int64)
        self._since_fault += 1
        return keys

    def _build(self, options: SourceOptions) -> CandidateSource:
        try:
            kind = pkgutil.resolve_name(options.source)
        except Exception as error:
            raise FreshrankError(
                f"cannot import {self._title}: {error!r}; install its package, or put it on "
                "PYTHONPATH"
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, CandidateSource)):
            raise FreshrankError(f"{self._title} must be a subclass of freshrank.CandidateSource")
        try:
            return kind(**options.model_copy(deep=True).options)
        except Exception as error:
            raise FreshrankError(
                f"cannot start {self._title}: {error!r}; check the class and its options"
            ) from error


def _ids(answer: object, most: int) -> list[str]:
    if isinstance(answer, str | bytes) or not isinstance(answer, Iterable):
        raise TypeError(f"candidates() must return item ids, not one {type(answer).__name__}")
    ids = list(islice(answer, most))
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, str | int | np.integer):
            raise TypeError(f"an item id is a string or a whole number, not a {kind.__name__}")
    return list(map(str, ids))
