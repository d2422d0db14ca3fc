"""The engine of vLLM servers. It needs no vLLM in this process."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import torch

from covey.engine.config import EngineConfig
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.vllm.api import ServerSettings
from covey.engine.vllm.base import IN_FLIGHT, generate_in
from covey.engine.vllm.connection import ServerNeeds
from covey.engine.vllm.server import Server, Weights
from covey.engine.vllm.store import WeightStore
from covey.engine.vllm.weights import Named, adapter_weights, drain, full_weights, write_adapter, write_full
from covey.errors import EngineError
from covey.model.policy import Policy
from covey.utils.aio import TaskSet
from covey.utils.distributed import Ranks

_GLANCE = 0.02  # seconds that `advance` waits for a turn, before environments get their say


class RemoteEngine:
    """Every rank samples from every server. Rank 0 writes the weights and has the servers load them."""

    exact = False

    def __init__(
        self,
        config: EngineConfig,
        servers: Mapping[str, ServerSettings],
        needs: ServerNeeds,
        context: int | None,
        ranks: Ranks,
        warn: Callable[[str], None],
    ) -> None:
        self.version, self.max_responses = 0, IN_FLIGHT * len(servers)
        self._needs, self._context, self._ranks = needs, context, ranks
        self._servers = [Server(url, settings, needs, config.timeout, warn) for url, settings in servers.items()]
        dtypes = {settings.dtype for settings in servers.values()}
        self._dtype: torch.dtype = getattr(torch, dtypes.pop()) if len(dtypes) == 1 else torch.float32
        self._shelf = WeightStore(config.weights_folder) if ranks.is_main else None
        self._id = ranks.gather("" if self._shelf is None else self._shelf.id)[0]
        self._weights: Weights | None = None
        self._updates = 0
        self._background = TaskSet()
        # anyio warns so when a request is cancelled as it connects.
        warnings.filterwarnings("ignore", "coroutine 'connect_tcp", RuntimeWarning)
        _allow_sockets(self.max_responses)

    def update_weights(self, version: int, policy: Policy) -> None:
        self._background.cancel_all()
        self._updates += 1
        weights = self._write(policy)
        self._ranks.run_on_main(lambda: self._background.run_all([server.push(weights) for server in self._servers]))
        self._weights, self.version = weights, version
        if self._shelf is not None:
            self._shelf.keep_only((weights.full, weights.adapter))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return generate_in(self.session(sampling), requests, sampling, self._context)

    def session(self, sampling: Sampling) -> Session:
        assert self._weights is not None, "update_weights comes first"
        first = self._ranks.rank % len(self._servers)
        return _Session(self._servers[first:] + self._servers[:first], self._weights, sampling, self._background)

    def rest(self) -> None:
        """The servers' memory is their own."""

    def close(self) -> None:
        self._background.cancel_all()
        if self._shelf is not None:
            self._shelf.remove()

    def _write(self, policy: Policy) -> Weights:
        """Under an adapter the full weights never change, and are written once."""
        number, adapter = self._updates, None
        if self._needs.lora_rank and self._weights is not None:
            full = self._weights.full
        else:
            full = self._put(f"full-{number}", full_weights(policy, self._dtype), write_full)
        if self._needs.lora_rank:
            named = adapter_weights(policy, self._dtype)
            adapter = self._put(f"adapter-{number}", named, lambda named, to: write_adapter(named, policy, to))
        return Weights(shelf=self._id, number=number, full=full, adapter=adapter)

    def _put(self, name: str, weights: Named, write: Callable[[Named, Path], None]) -> str:
        def work() -> str:
            try:
                if self._shelf is None:
                    return ""
                write(weights, self._shelf.path / name)
                return str(self._shelf.path / name)
            except OSError as error:
                raise EngineError(f"engine.weights_folder: the servers' weights cannot be written: {error}") from None
            finally:
                drain(weights)  # the other ranks are gathering them too

        return self._ranks.run_on_all(work)[0]


class _Session:
    """Episodes that start alike stay on one server, whose prefix cache then has their prompt and their past turns."""

    def __init__(self, servers: list[Server], weights: Weights, sampling: Sampling, background: TaskSet) -> None:
        self._servers, self._weights, self._sampling, self._background = servers, weights, sampling, background
        self._by_prompt: dict[tuple[int, ...], Server] = {}
        self._by_episode: dict[int, Server] = {}
        self._ended: SimpleQueue[tuple[int, Future[Completion]]] = SimpleQueue()
        self._open = 0

    @property
    def busy(self) -> bool:
        return self._open > 0

    def submit(self, episode: int, context: tuple[int, ...], seed: int, limit: int) -> None:
        if episode not in self._by_episode:
            in_turn = self._servers[len(self._by_prompt) % len(self._servers)]
            self._by_episode[episode] = self._by_prompt.setdefault(context, in_turn)
        work = self._by_episode[episode].complete(self._weights, context, self._sampling, seed, limit)
        self._open += 1
        self._background.start(work).add_done_callback(lambda future: self._ended.put((episode, future)))

    def advance(self) -> list[tuple[int, Completion]]:
        ended: list[tuple[int, Completion]] = []
        try:
            with suppress(Empty):
                while True:
                    episode, future = self._ended.get(block=not ended, timeout=_GLANCE)
                    self._open -= 1
                    ended.append((episode, future.result()))
        except BaseException:
            self._background.cancel_all()
            raise
        return ended

    def release(self, episode: int) -> None:
        self._by_episode.pop(episode, None)


def _allow_sockets(count: int) -> None:
    """Many systems start a process with room for 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
