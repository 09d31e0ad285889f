"""The operations that ask about one user."""

from aiohttp import web

from freshrank.messages import MAX_ID_LENGTH, MAX_MESSAGE_BYTES, MAX_VALUES
from freshrank.runtime.http_error import HttpError
from freshrank.schema.queries import (
    MAX_EXPLAINED,
    Inspect,
    Question,
    Rank,
    Ranked,
    Recommend,
    UserState,
)
from freshrank.web.backend import Backend, Elsewhere
from freshrank.web.forwarding import Forwarder
from freshrank.web.operations import Operation, Parameter, read_body
from freshrank.web.replies import reply

_USER = Parameter("id", "path", "string", "The user's id, percent-encoded.")
_EXPLAIN = Parameter("explain", "query", "boolean", f"Explain the first {MAX_EXPLAINED} entries.")
_REFUSALS = {
    400: "The request is malformed, or past a limit.",
    503: "The user's worker is restoring, busy or out of reach. Try again, or fall back.",
}
_BODY_REFUSALS = {408: "The body came too slowly.", 413: f"Over {MAX_MESSAGE_BYTES} bytes."}
_EXAMPLE = Rank("user-001", ["music-0012", "travel-0340", "pets-0555"], {"tab": "home"})


def operations(backend: Backend, forwarder: Forwarder) -> list[Operation]:
    async def rank(request: web.Request) -> web.Response:
        """Order your own candidates for a user.

        Items that the user has disliked, and removed items, move to `dropped`. Nothing is
        recorded: send an impression for what you then show.
        """
        question = await read_body(request, Rank)
        values = (question.context or {}).values()
        if (count := sum(len(one) if isinstance(one, list) else 1 for one in values)) > MAX_VALUES:
            raise HttpError(400, f"`context` has {count} values; the limit is {MAX_VALUES}")
        return await ask(request, question)

    async def scores(request: web.Request) -> web.Response:
        """The user's list from freshrank's own candidates, computed now."""
        return await ask(request, Recommend(_user(request)))

    async def user(request: web.Request) -> web.Response:
        """The user's three sequences, interval variance and class."""
        return await ask(request, Inspect(_user(request)))

    async def ask(request: web.Request, question: Question) -> web.Response:
        forwarder.check_sender(request)
        answer = await backend.answer(question, explain=_wants_explanation(request))
        if isinstance(answer, Elsewhere):
            return await forwarder.forward(request, answer.url)
        return reply(answer)

    return [
        Operation("/rank", rank, Ranked, _EXAMPLE, [_EXPLAIN], _REFUSALS | _BODY_REFUSALS),
        Operation("/users/{id}/scores", scores, Ranked, None, [_USER, _EXPLAIN], _REFUSALS),
        Operation("/users/{id}", user, UserState, None, [_USER], _REFUSALS),
    ]


def _user(request: web.Request) -> str:
    name = request.match_info["id"]
    if len(name) > MAX_ID_LENGTH:
        raise HttpError(400, f"the id has {len(name)} characters; the limit is {MAX_ID_LENGTH}")
    if not request.raw_path.isascii():
        raise HttpError(400, "the id must be percent-encoded UTF-8")
    return name


def _wants_explanation(request: web.Request) -> bool:
    text = request.query.get("explain", "false").lower()
    if text not in ("true", "false", "1", "0"):
        raise HttpError(400, "`explain` must be true or false")
    return text in ("true", "1")
