"""Keeps one vLLM server on the run's latest weights, and recovers from failures and restarts.

vLLM reports the weight label under which each token was sampled. A server gets a unique label only after it has loaded
the weights and reset its cache. A response with any other label, as after a restart, is discarded.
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
from covey.engine.vllm import api
from covey.engine.vllm.base import IN_FLIGHT, as_completion, check_context_length
from covey.engine.vllm.connection import Connection, ServerRequirements, TransientServerError, UnusableServerError
from covey.engine.vllm.store import label_for, store_id_of
from covey.errors import EngineError

Value = TypeVar("Value")

TRIES = 4
PAUSE = 0.5  # seconds before a retry, and between looks at a server that is down


@dataclass(frozen=True, kw_only=True)
class WeightVersion:
    """One version of the policy's weights on disk: the folders of the full weights and of any adapter."""

    store_id: str
    """The id of the `WeightStore`, which identifies the run."""
    number: int
    """The number of the weight update, counted from 1."""
    full: str
    adapter: str | None

    @property
    def folder(self) -> Path:
        return Path(self.full).parent

    @property
    def label(self) -> str:
        return label_for(self.store_id, self.number)


class Server:
    """One vLLM server. Each operation is attempted up to `TRIES` times before it raises `EngineError`."""

    def __init__(
        self,
        url: str,
        settings: api.ServerSettings,
        requirements: ServerRequirements,
        timeout: float,
        warn: Callable[[str], None],
    ) -> None:
        self._connection, self._settings, self._requirements = Connection(url, timeout), settings, requirements
        self._timeout, self._warn = timeout, warn
        self._name = f"the vLLM server at {url}"
        self._slots, self._recovery_lock = asyncio.Semaphore(IN_FLIGHT), asyncio.Lock()
        self._recovered_at = self._warned_at = 0.0

    async def push(self, weights: WeightVersion) -> None:
        """Load these weights on the server. A run's first push may take the server over from an earlier run."""
        await self._retry(lambda: self._load(weights, taking_over=weights.number == 1))
        self._recovered_at = time.monotonic()

    async def complete(
        self, weights: WeightVersion, prompt: tuple[int, ...], sampling: Sampling, seed: int, limit: int
    ) -> Completion:
        """Sample one response with these weights, reloading them first if an attempt has failed."""
        failed_at: float | None = None

        async def attempt() -> Completion:
            nonlocal failed_at
            if failed_at is not None:
                await self._recover(weights, failed_at)
            try:
                return await self._sample(weights, prompt, sampling, seed, limit)
            finally:
                failed_at = time.monotonic()

        async with self._slots:
            return await self._retry(attempt)

    async def _sample(
        self, weights: WeightVersion, prompt: tuple[int, ...], sampling: Sampling, seed: int, limit: int
    ) -> Completion:
        check_context_length(self._settings.context, prompt, limit, self._name, "its --max-model-len")
        model = self._settings.name if weights.adapter is None else api.ADAPTER
        call = api.complete(model, prompt, api.sampling_fields(sampling, seed, limit))
        response: api.CompletionResponse = await self._connection.request(call, api.read_completion)
        if response.token_ids and response.labels != {weights.label}:
            raise TransientServerError("sampled with other weights than it was sent")
        if (completion := as_completion(response.token_ids, response.logprobs, sampling, limit)) is None:
            raise TransientServerError("broke off a response")
        return completion

    async def _retry(self, attempt: Callable[[], Awaitable[Value]]) -> Value:
        try:
            for _ in range(TRIES - 1):
                try:
                    return await attempt()
                except TransientServerError as error:
                    self._warn_once(error)
                await asyncio.sleep(PAUSE)
            return await attempt()
        except UnusableServerError as error:
            raise EngineError(f"{self._name} {error}") from None
        except TransientServerError as error:
            raise EngineError(
                f"{self._name} failed {TRIES} times; the last time it {error}. "
                f"See its log, and restart it or take it out of engine.servers."
            ) from None

    def _warn_once(self, error: TransientServerError) -> None:
        """Warn once per outage, however many requests fail."""
        if self._warned_at <= self._recovered_at:
            self._warned_at = time.monotonic()
            self._warn(f"{self._name} {error}; trying again")

    async def _recover(self, weights: WeightVersion, since: float) -> None:
        """Reload the weights if necessary, unless another request has already done so after the time `since`."""
        async with self._recovery_lock:
            if self._recovered_at <= since:
                await self._load(weights)
                self._recovered_at = time.monotonic()

    async def _load(self, weights: WeightVersion, taking_over: bool = False) -> None:
        await self._wait_until_up()
        async with self._rank_lock(weights):
            current_label = await self._connection.request(api.LABEL, api.read_label)
            if current_label == weights.label:
                return
            if store_id_of(current_label) not in (None, weights.store_id) and not taking_over:
                raise UnusableServerError("has been taken over by another run; each needs servers of its own.")
            has_base = store_id_of(current_label) == weights.store_id and current_label != label_for(
                weights.store_id, "loading"
            )
            if not has_base:  # it may have been started again in another way
                self._settings = await self._connection.checked_settings(self._requirements)
            await self._replace(weights, has_base)

    async def _replace(self, weights: WeightVersion, has_base: bool) -> None:
        request, loading = self._connection.request, label_for(weights.store_id, "loading")
        await request(api.set_label(loading))
        try:
            if weights.adapter is None or not has_base:
                await request(api.load_weights(weights.full))
            if weights.adapter is not None:
                await request(api.load_adapter(weights.adapter))
        except TransientServerError as error:
            if error.status is None:
                raise
            raise TransientServerError(
                f"{error} (it must be able to read {weights.folder}: see engine.weights_folder)"
            ) from None
        if not await request(api.RESET_CACHE, api.read_success):
            raise TransientServerError("would not reset its prefix cache")
        if await request(api.LABEL, api.read_label) != loading:
            raise TransientServerError("was restarted while it loaded weights")
        await request(api.set_label(weights.label))

    async def _wait_until_up(self) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return await self._connection.request(api.VERSION)
            except TransientServerError as error:
                if time.monotonic() >= deadline:
                    raise UnusableServerError(
                        f"{error}, and was not back within {self._timeout:g} s (engine.timeout). "
                        f"Restart it, or take it out of engine.servers."
                    ) from None
                self._warn_once(error)
            await asyncio.sleep(PAUSE)

    @asynccontextmanager
    async def _rank_lock(self, weights: WeightVersion) -> AsyncIterator[None]:
        """Hold a file lock for this server, because any rank may be the first to find it restarted."""
        name = hashlib.sha256(self._connection.url.encode()).hexdigest()[:16]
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
