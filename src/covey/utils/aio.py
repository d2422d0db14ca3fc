"""Running users' coroutines from threads that have no event loop."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import cache
from typing import Any

_LOCK = threading.Lock()


def start(awaitable: Awaitable[Any]) -> Future[Any]:
    async def awaited() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would stop the loop
            raise RuntimeError(f"called sys.exit({error.code!r})") from error

    with _LOCK:
        return asyncio.run_coroutine_threadsafe(awaited(), _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all, because a user's client stays bound to the first that it meets."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="covey-loop", daemon=True).start()
    return loop
