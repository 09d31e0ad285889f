"""freshrank: Kafka events in, a model that never stops learning, fresh rankings out.

`Learner` runs it inside a Python program, and `Client` talks to a deployment. `Ranker` and
`CandidateSource` are the bases of your own models. Each is imported when it is first used, so that
importing this package loads neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from freshrank.errors import FreshrankError, InvalidEventError

__all__ = [
    "CandidateRequest",
    "CandidateSource",
    "Client",
    "Figures",
    "FreshrankError",
    "InvalidEventError",
    "Learner",
    "Ranker",
    "Ranking",
    "ScoredItem",
    "__version__",
]

_MODULES = {
    "CandidateRequest": "freshrank.core.serving.sources",
    "CandidateSource": "freshrank.core.serving.sources",
    "Client": "freshrank.client",
    "Figures": "freshrank.embedded.figures",
    "Learner": "freshrank.learner",
    "Ranker": "freshrank.models.rankers.base",
    "Ranking": "freshrank.messages",
    "ScoredItem": "freshrank.messages",
}

if TYPE_CHECKING:
    from freshrank.client import Client
    from freshrank.core.serving.sources import CandidateRequest, CandidateSource
    from freshrank.embedded.figures import Figures
    from freshrank.learner import Learner
    from freshrank.messages import Ranking, ScoredItem
    from freshrank.models.rankers.base import Ranker

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("freshrank")
        if name not in _MODULES:
            raise AttributeError(f"module 'freshrank' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
