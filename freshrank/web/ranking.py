"""The operations that ask about a user or an item."""

import msgspec
from aiohttp import web

from freshrank.messages import MAX_ID_LENGTH, MAX_MESSAGE_BYTES
from freshrank.runtime.http_error import HttpError
from freshrank.schema.declared import Declared
from freshrank.schema.queries import (
    DEFAULT_SIMILAR,
    MAX_EXPLAINED,
    MAX_K,
    FindSimilar,
    Inspect,
    Question,
    Rank,
    Ranked,
    Recommend,
    SimilarItems,
    UserArm,
    UserState,
)
from freshrank.web.backend import Backend, Elsewhere
from freshrank.web.forwarding import Forwarder
from freshrank.web.operations import Operation, Parameter, read_body
from freshrank.web.replies import reply

_USER = Parameter("id", "path", "string", "The user's id, percent-encoded.")
_EXPLAIN = Parameter("explain", "query", "boolean", f"Explain the first {MAX_EXPLAINED} entries.")
_SIMILAR = [
    Parameter("id", "path", "string", "The item's id, percent-encoded."),
    Parameter("k", "query", "integer", f"How many: {DEFAULT_SIMILAR}, or up to {MAX_K}."),
    Parameter("surface", "query", "string", "Whose rules apply, if not the default surface's."),
    Parameter("where", "query", "string", "One more rule, over `item.*`."),
]
_REFUSALS = {
    400: "The request is malformed or past a limit, its rule is bad, or its surface is unknown.",
    503: "The worker is restoring, busy or out of reach. Try again, or fall back.",
}
_BODY_REFUSALS = _REFUSALS | {
    408: "The body came too slowly.",
    413: f"Over {MAX_MESSAGE_BYTES} bytes.",
}
_ARM_REFUSALS = {400: "The id is malformed.", 503: "No report of a trainer has been read yet."}
_RECOMMEND = Recommend("user-001", k=5, exclude=["music-0012"])
_RANK = Rank("user-001", ["music-0012", "travel-0340", "pets-0555"], {"tab": "home"})


def operations(backend: Backend, forwarder: Forwarder, declared: Declared) -> list[Operation]:
    async def recommend(request: web.Request) -> web.Response:
        """Make a user a list now, with a size, a surface, an anchor or a rule of its own.

        Nothing is recorded: send an impression for what you then show.
        """
        return await ask(request, await read_body(request, Recommend))

    async def rank(request: web.Request) -> web.Response:
        """Order your own candidates for a user.

        Items that are disliked or removed, or break a rule of the surface, move to `dropped`.
        Nothing is recorded: send an impression for what you then show.
        """
        return await ask(request, await read_body(request, Rank))

    async def similar(request: web.Request) -> web.Response:
        """The items that are most like this one, the same for every user.

        They are alike by who clicks them and by their content. An unknown item has none.
        """
        fields = {"item": _id(request), **request.query}
        try:
            question = msgspec.convert(fields, FindSimilar, strict=False)
        except msgspec.ValidationError as error:
            raise HttpError(400, f"bad query: {error}") from error
        if question.k > MAX_K:
            raise HttpError(400, f"`k` is {question.k}; the limit is {MAX_K}")
        return await ask(request, question)

    async def scores(request: web.Request) -> web.Response:
        """The user's list for the default surface, computed now."""
        return await ask(request, Recommend(_id(request)))

    async def user(request: web.Request) -> web.Response:
        """The user's three sequences, interval variance and class."""
        return await ask(request, Inspect(_id(request)))

    async def arm(request: web.Request) -> web.Response:
        """The arm of any user, known or not. It reads no state, and waits for no worker."""
        name, assignment = _id(request), backend.assignment()
        found = assignment.arm_of(name)
        return reply(UserArm(name, found, found in assignment.external))

    async def ask(request: web.Request, question: Question) -> web.Response:
        forwarder.check_sender(request)
        context = question.context if isinstance(question, Rank | Recommend) else None
        if fault := declared.fault("`context`", context):
            raise HttpError(400, fault)
        answer = await backend.answer(question, explain=_wants_explanation(request))
        if isinstance(answer, Elsewhere):
            return await forwarder.forward(request, answer.url)
        return reply(answer)

    return [
        Operation("/recommend", recommend, Ranked, _RECOMMEND, [_EXPLAIN], _BODY_REFUSALS),
        Operation("/rank", rank, Ranked, _RANK, [_EXPLAIN], _BODY_REFUSALS),
        Operation("/items/{id}/similar", similar, SimilarItems, None, _SIMILAR, _REFUSALS),
        Operation("/users/{id}/scores", scores, Ranked, None, [_USER, _EXPLAIN], _REFUSALS),
        Operation("/users/{id}/arm", arm, UserArm, None, [_USER], _ARM_REFUSALS),
        Operation("/users/{id}", user, UserState, None, [_USER], _REFUSALS),
    ]


def _id(request: web.Request) -> str:
    name = request.match_info["id"]
    if len(name) > MAX_ID_LENGTH:
        raise HttpError(400, f"the id has {len(name)} characters; the limit is {MAX_ID_LENGTH}")
    if not request.raw_path.isascii():
        raise HttpError(400, "the id and the query must be percent-encoded UTF-8")
    return name


def _wants_explanation(request: web.Request) -> bool:
    text = request.query.get("explain", "false").lower()
    if text not in ("true", "false", "1", "0"):
        raise HttpError(400, "`explain` must be true or false")
    return text in ("true", "1")
