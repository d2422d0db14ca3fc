"""One vLLM server, kept on a run's newest weights.

vLLM says of every token which label its weights had. Weights get a label that no others ever have, once they are
loaded and the cache is reset. A response with any other label, such as a restarted server's, is thrown away.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from covey.engine.protocol import Completion, Sampling
from covey.engine.vllm import api as dialect
from covey.engine.vllm.base import IN_FLIGHT, as_completion, refuse_past
from covey.engine.vllm.connection import Connection, ServerNeeds, Trouble, Unfit
from covey.engine.vllm.store import label_for, store_of
from covey.errors import EngineError

Value = TypeVar("Value")

TRIES = 4
PAUSE = 0.5  # seconds before a retry, and between looks at a server that is down


@dataclass(frozen=True, kw_only=True)
class Weights:
    shelf: str
    """Its id, which stands for the run."""
    number: int
    """Counts a run's updates, from 1."""
    full: str
    adapter: str | None

    @property
    def folder(self) -> Path:
        return Path(self.full).parent

    @property
    def label(self) -> str:
        return label_for(self.shelf, self.number)


class Server:
    def __init__(
        self,
        url: str,
        settings: dialect.ServerSettings,
        needs: ServerNeeds,
        timeout: float,
        warn: Callable[[str], None],
    ) -> None:
        self._link, self._settings, self._needs = Connection(url, timeout), settings, needs
        self._timeout, self._warn = timeout, warn
        self._name = f"the vLLM server at {url}"
        self._places, self._mending = asyncio.Semaphore(IN_FLIGHT), asyncio.Lock()
        self._mended = self._warned = 0.0

    async def push(self, weights: Weights) -> None:
        await self._persist(lambda: self._load(weights, taking_over=weights.number == 1))
        self._mended = time.monotonic()

    async def complete(
        self, weights: Weights, prompt: tuple[int, ...], sampling: Sampling, seed: int, limit: int
    ) -> Completion:
        failed: float | None = None

        async def attempt() -> Completion:
            nonlocal failed
            if failed is not None:
                await self._mend(weights, failed)
            try:
                return await self._sample(weights, prompt, sampling, seed, limit)
            finally:
                failed = time.monotonic()

        async with self._places:
            return await self._persist(attempt)

    async def _sample(
        self, weights: Weights, prompt: tuple[int, ...], sampling: Sampling, seed: int, limit: int
    ) -> Completion:
        refuse_past(self._settings.context, prompt, limit, self._name, "its --max-model-len")
        model = self._settings.name if weights.adapter is None else dialect.ADAPTER
        call = dialect.complete(model, prompt, dialect.sampling_fields(sampling, seed, limit))
        answer: dialect.Answer = await self._link.ask(call, dialect.read_answer)
        if answer.token_ids and answer.labels != {weights.label}:
            raise Trouble("sampled with other weights than it was sent")
        if (completion := as_completion(answer.token_ids, answer.logprobs, sampling, limit)) is None:
            raise Trouble("broke off a response")
        return completion

    async def _persist(self, attempt: Callable[[], Awaitable[Value]]) -> Value:
        try:
            for _ in range(TRIES - 1):
                try:
                    return await attempt()
                except Trouble as trouble:
                    self._tell(trouble)
                await asyncio.sleep(PAUSE)
            return await attempt()
        except Unfit as unfit:
            raise EngineError(f"{self._name} {unfit}") from None
        except Trouble as trouble:
            raise EngineError(
                f"{self._name} failed {TRIES} times; the last time it {trouble}. "
                f"See its log, and restart it or take it out of engine.servers."
            ) from None

    def _tell(self, trouble: Trouble) -> None:
        """Once for all the requests that fail together."""
        if self._warned <= self._mended:
            self._warned = time.monotonic()
            self._warn(f"{self._name} {trouble}; trying again")

    async def _mend(self, weights: Weights, since: float) -> None:
        """Many requests fail together, and one of them sees to the server."""
        async with self._mending:
            if self._mended <= since:
                await self._load(weights)
                self._mended = time.monotonic()

    async def _load(self, weights: Weights, taking_over: bool = False) -> None:
        await self._wait_until_up()
        async with self._alone_among_ranks(weights):
            held = await self._link.ask(dialect.LABEL, dialect.read_label)
            if held == weights.label:
                return
            if store_of(held) not in (None, weights.shelf) and not taking_over:
                raise Unfit("has been taken over by another run; each needs servers of its own.")
            has_base = store_of(held) == weights.shelf and held != label_for(weights.shelf, "loading")
            if not has_base:  # it may have been started again in another way
                self._settings = await self._link.settings_for(self._needs)
            await self._replace(weights, has_base)

    async def _replace(self, weights: Weights, has_base: bool) -> None:
        ask, loading = self._link.ask, label_for(weights.shelf, "loading")
        await ask(dialect.set_label(loading))
        try:
            if weights.adapter is None or not has_base:
                await ask(dialect.load_weights(weights.full))
            if weights.adapter is not None:
                await ask(dialect.load_adapter(weights.adapter))
        except Trouble as trouble:
            if trouble.status is None:
                raise
            raise Trouble(f"{trouble} (it must be able to read {weights.folder}: see engine.weights_folder)") from None
        if not await ask(dialect.RESET_CACHE, dialect.read_success):
            raise Trouble("would not reset its prefix cache")
        if await ask(dialect.LABEL, dialect.read_label) != loading:
            raise Trouble("was restarted while it loaded weights")
        await ask(dialect.set_label(weights.label))

    async def _wait_until_up(self) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return await self._link.ask(dialect.VERSION)
            except Trouble as trouble:
                if time.monotonic() >= deadline:
                    raise Unfit(
                        f"{trouble}, and was not back within {self._timeout:g} s (engine.timeout). "
                        f"Restart it, or take it out of engine.servers."
                    ) from None
                self._tell(trouble)
            await asyncio.sleep(PAUSE)

    @asynccontextmanager
    async def _alone_among_ranks(self, weights: Weights) -> AsyncIterator[None]:
        """Ranks sample apart, so any of them may be the first to find a server restarted."""
        name = hashlib.sha256(self._link.url.encode()).hexdigest()[:16]
        lock = FileLock(weights.folder / f"{name}.lock")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0)
            except Timeout:
                await asyncio.sleep(PAUSE)
        try:
            yield
        finally:
            lock.release()
