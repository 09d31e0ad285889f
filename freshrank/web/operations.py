"""An operation is declared once, and gives both its route and its part of the OpenAPI document."""

import asyncio
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from freshrank.runtime.http_error import HttpError
from freshrank.web.replies import ErrorBody

BODY_TIMEOUT_S = 10
_MAX_QUOTED = 64
Body = TypeVar("Body")


class Parameter(NamedTuple):
    """A parameter in an operation's path or query."""

    name: str
    location: str  # "path" or "query"
    kind: str  # a JSON Schema type
    description: str


class Operation(NamedTuple):
    """One route of the HTTP API, described by its handler's docstring. With a `body`, a POST."""

    path: str
    handler: Handler
    answer: type | None  # None for plain text
    body: msgspec.Struct | None = None  # an example, whose type is the schema
    parameters: Sequence[Parameter] = ()
    refusals: Mapping[int, str] = {}
    public: bool = False

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    @property
    def query_names(self) -> list[str]:
        return [one.name for one in self.parameters if one.location == "query"]

    def route(self) -> web.RouteDef:
        pattern = self.path.replace("}", ":[^/]+}")  # by default, an id could hold no braces
        return web.route(self.method, pattern, self.handler)


def check_query(request: web.Request, known: Sequence[str]) -> None:
    """A parameter that was ignored would let `?limit=5` pass for a limit."""
    for name in request.query:
        if name not in known:
            takes = "only " + ", ".join(f"`{one}`" for one in known) if known else "none"
            cause = f"unknown query parameter `{name[:_MAX_QUOTED]}`; this path takes {takes}"
            raise HttpError(400, cause)
        if len(request.query.getall(name)) > 1:
            raise HttpError(400, f"the query parameter `{name}` is given more than once")


async def read_body(request: web.Request, kind: type[Body]) -> Body:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return msgspec.json.decode(await request.read(), type=kind)
    except TimeoutError as error:
        raise HttpError(408, f"the body took over {BODY_TIMEOUT_S} s to arrive") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"bad body: {error}") from error


def openapi(operations: Sequence[Operation]) -> dict[str, Any]:
    bodies = [type(one.body) for one in operations if one.body is not None]
    kinds: list[type] = [ErrorBody, *bodies, *(one.answer for one in operations if one.answer)]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content: dict[type, dict[str, Any]] = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "freshrank", "version": version("freshrank")},
        "paths": {one.path: {one.method.lower(): _describe(one, content)} for one in operations},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, content: dict[type, dict[str, Any]]) -> dict[str, Any]:
    summary, _, details = (operation.handler.__doc__ or "").partition("\n")
    refusals = {400: "A query parameter is unknown."} | dict(operation.refusals)
    if not operation.public:
        refusals[401] = "The token is missing or wrong."
        refusals[403] = "No token is set, and the request came through another site's name or page."
    text = {"text/plain": {"schema": {"type": "string"}}}
    answer = content[operation.answer] if operation.answer else text
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": summary,
        "description": " ".join(details.split()),
        "security": [] if operation.public else [{"token": []}, {}],
        "parameters": [
            {
                "name": name,
                "in": location,
                "required": location == "path",
                "description": description,
                "schema": {"type": kind},
            }
            for name, location, kind, description in operation.parameters
        ],
        "responses": {"200": {"description": "The answer.", "content": answer}}
        | {
            str(status): {"description": cause, "content": content[ErrorBody]}
            for status, cause in sorted(refusals.items())
        },
    }
    if operation.body is not None:
        media = content[type(operation.body)]["application/json"] | {"example": operation.body}
        described["requestBody"] = {"required": True, "content": {"application/json": media}}
    return described
