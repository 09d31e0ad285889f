"""What the HTTP server needs from a shell."""

from typing import NamedTuple, Protocol

from freshrank.runtime.metrics import Metrics
from freshrank.schema.assignment import Assignment
from freshrank.schema.queries import Answer, Question


class Elsewhere(NamedTuple):
    """The address of the process that can answer a request."""

    url: str


class Backend(Protocol):
    """The shell behind the HTTP server."""

    metrics: Metrics
    deployment: str  # the same in all processes that may forward to each other

    def unready(self) -> str | None:
        """Why this process should not be sent requests yet, if it should not."""

    def assignment(self) -> Assignment:
        """The split of the users into arms. Raises `HttpError` if it is not known yet."""

    async def answer(self, question: Question, *, explain: bool) -> Answer | Elsewhere:
        """Raises `HttpError` if no process can answer just now, and `RuleError` for a bad rule."""
