"""Waiting for several steps that run at once."""

import asyncio
from collections.abc import Awaitable, Iterable


async def finish_all(steps: Iterable[Awaitable[None]]) -> None:
    """Let every step finish before raising, so that none outlives what it works on."""
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
