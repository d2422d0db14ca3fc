"""What an episode's coroutine can ask of the scheduler that runs it, which is not asyncio's."""

import types
from collections.abc import Awaitable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

OWN_INDEX = object()
"""Asks for the index under which results reach the coroutine."""


class Together(NamedTuple):
    """Asks for these to be run at once. The answer is a list of what each returned."""

    awaitables: list[Awaitable[Any]]


@types.coroutine
def ask(request: object = None) -> Generator[Any, Any, Any]:
    """Suspend a coroutine until the scheduler answers. Without a request, wait for a result under its index."""
    return (yield request)


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Run a rollout part's coroutines at once, so that they share a batch, and return their results in order.

    Use it in place of `asyncio.gather`, since a rollout part does not run on an event loop. If any of them raises, the
    first error is raised once all have ended.
    """
    errors: dict[int, Exception] = {}

    async def guarded(place: int, awaitable: Awaitable[T]) -> T | None:
        try:
            return await awaitable
        except Exception as error:
            errors[place] = error
            return None

    together = Together([guarded(*each) for each in enumerate(awaitables)])
    results: list[T] = await ask(together) if together.awaitables else []
    if errors:
        raise errors[min(errors)]
    return results
