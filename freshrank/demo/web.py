"""`freshrank demo --serve`: the simulated feed goes on, and a visitor joins it as one more user."""

import asyncio
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
from aiohttp import web

from freshrank.demo.loop import InProcess, demo_world, play
from freshrank.demo.simulation import Activity, Feed
from freshrank.messages import MAX_SLATE, Feedback, Id, Impression
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.assignment import Assignment
from freshrank.schema.queries import Answer, Question, Ranked, Recommend
from freshrank.web.operations import Operation, read_body
from freshrank.web.replies import reply
from freshrank.web.server import serving

_ROUND_S = demo_world().round_ms / 1000


class Reaction(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A visitor's reaction: they passed over the items in `passed`, and then reacted to `item`."""

    user: Id
    item: Id
    passed: Annotated[list[Id], msgspec.Meta(max_length=MAX_SLATE - 1)] = []


class Playground:
    """The embedded shell, as the HTTP server sees it."""

    deployment = "demo"

    def __init__(self, service: InProcess) -> None:
        self.metrics = service.metrics
        self._service = service
        self._executor = SerialExecutor()

    def unready(self) -> None:
        return None

    def assignment(self) -> Assignment:
        return self._service.engine.trainer.bundle.assignment

    async def answer(self, question: Question, *, explain: bool) -> Answer:
        engine = self._service.engine
        return await self._executor.visit(lambda: engine.answer(question, explain=explain))

    async def serve(self, listener: socket.socket, rounds: Iterator[object]) -> None:
        """Play the rounds at the simulation's own pace, until cancelled."""
        settings, loop = self._service.engine.settings, asyncio.get_running_loop()
        try:
            async with serving(self, settings, listener, self._operations()):
                while True:
                    started = loop.time()
                    await self._executor.take(lambda: next(rounds, None))
                    # On a slow machine the feed slows down, so that the visitor need not wait.
                    spent = loop.time() - started
                    await asyncio.sleep(max(_ROUND_S - spent, 2 * spent))
        finally:
            await self._executor.wait()  # the store is closed next

    def _operations(self) -> list[Operation]:
        async def click(request: web.Request) -> web.Response:
            """In the demo only: click an item as this user, and get their new list."""
            return await self._react(request, disliked=False)

        async def dislike(request: web.Request) -> web.Response:
            """In the demo only: dislike an item as this user, and get their new list."""
            return await self._react(request, disliked=True)

        example, refusals = Reaction("you", "music-0012"), {400: "The body is malformed."}
        return [
            Operation("/demo/click", click, Ranked, example, refusals=refusals),
            Operation("/demo/dislike", dislike, Ranked, example, refusals=refusals),
        ]

    async def _react(self, request: web.Request, *, disliked: bool) -> web.Response:
        reaction, service = await read_body(request, Reaction), self._service

        def deliver() -> Answer:
            now = service.now_ms()
            shown = [Impression(reaction.user, [*reaction.passed, reaction.item], ts=now)]
            feedback = [Feedback(reaction.user, reaction.item, ts=now + 1)]
            clicks, dislikes = ([], feedback) if disliked else (feedback, [])
            service.deliver(Activity([], shown, clicks, dislikes), now + 2)
            return service.engine.answer(Recommend(reaction.user))

        return reply(await self._executor.visit(deliver))


def serve(feed: Feed, service: InProcess, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM."""

    async def until_stopped() -> None:
        rounds = play(feed, service, sys.maxsize)
        running = asyncio.create_task(Playground(service).serve(listener, rounds))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            await running

    asyncio.run(until_stopped())
