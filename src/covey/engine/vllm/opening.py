"""Finding out whether vLLM can serve a run, before any weights load, and then starting its engine."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from urllib.parse import urlsplit

from covey.engine.config import EngineConfig
from covey.engine.protocol import Engine
from covey.engine.vllm import api as dialect
from covey.engine.vllm.connection import Connection, ServerNeeds, Trouble, Unfit
from covey.engine.vllm.store import is_in_use, store_of
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.utils.distributed import Ranks

Start = Callable[[], Engine]
Warn = Callable[[str], None]

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_SECONDS_TO_GREET = 120  # a server's first account of itself lists its installed packages
_LOCAL = 'engine.name = "local"'


def prepare_vllm(config: EngineConfig, model: ModelConfig, source: ModelInfo, ranks: Ranks, warn: Warn) -> Start:
    """Refuses what can be refused now. What it returns starts an engine, which has yet to be given weights."""
    ranks.run_on_all(lambda: _check(config, model, source, ranks))
    if not config.servers:
        return partial(_embedded, config, model, source, ranks)
    needs = ServerNeeds(model=source.base, architecture=source.architecture.to_dict(), lora_rank=model.lora_rank)
    servers = ranks.run_on_all(lambda: _greet_all(config, needs))[0]
    return partial(_remote, config, servers, needs, source.context, ranks, warn)


def _embedded(config: EngineConfig, model: ModelConfig, source: ModelInfo, ranks: Ranks) -> Engine:
    from covey.engine.vllm.embedded import EmbeddedEngine

    return EmbeddedEngine(config, model, source, ranks)


def _remote(
    config: EngineConfig,
    servers: dict[str, dialect.ServerSettings],
    needs: ServerNeeds,
    context: int | None,
    ranks: Ranks,
    warn: Warn,
) -> Engine:
    from covey.engine.vllm.remote import RemoteEngine

    return RemoteEngine(config, servers, needs, context, ranks, warn)


def _check(config: EngineConfig, model: ModelConfig, source: ModelInfo, ranks: Ranks) -> None:
    if model.lora_rank > dialect.LORA_RANKS[-1]:
        raise InputError(f"model.lora_rank: vLLM takes adapters up to rank {dialect.LORA_RANKS[-1]}")
    if source.architecture.get_text_config() is not source.architecture:
        raise InputError(
            f"engine.name: {source.name} reads more than text, and vLLM is sent only token ids, "
            f"which do not hold an image; set {_LOCAL}"
        )
    if not config.servers:
        if model.device.startswith("cuda:") and int(model.device.removeprefix("cuda:")):
            raise InputError("model.device: vLLM takes the first GPU, so choose one with CUDA_VISIBLE_DEVICES instead")
        _check_package()
    _check_folder(config, ranks)


def _check_package() -> None:
    ways = f"run `pip install '{dialect.REQUIREMENT}'`, name servers in engine.servers, or set {_LOCAL}"
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise InputError(f"engine.name: vLLM is not installed; {ways}") from None
    if not dialect.is_supported(version):
        raise InputError(f"engine.name: Covey works with vLLM {dialect.VERSIONS}, not {version}; {ways}")


def _check_folder(config: EngineConfig, ranks: Ranks) -> None:
    if (folder := config.weights_folder) is not None:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise InputError(f"engine.weights_folder: {folder} cannot be made: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"engine.weights_folder: {folder} cannot be written to")
    elif config.servers:
        elsewhere = any(urlsplit(url).hostname not in _THIS_MACHINE for url in config.servers)
        if elsewhere or ranks.size > ranks.local_size:
            raise InputError(
                "engine.weights_folder: is required with several machines; "
                "give a folder that every rank and server has under the same path"
            )


def _greet_all(config: EngineConfig, needs: ServerNeeds) -> dict[str, dialect.ServerSettings]:
    async def inspect(link: Connection) -> dialect.ServerSettings:
        settings = await link.settings_for(needs)
        shelf = store_of(await link.ask(dialect.LABEL, dialect.read_label))
        if shelf is not None and is_in_use(config.weights_folder, shelf):
            raise Unfit(f"holds the weights of a run that is still going; start another server, or set {_LOCAL}")
        return settings

    def greet(url: str) -> dialect.ServerSettings:
        try:
            return asyncio.run(inspect(Connection(url, _SECONDS_TO_GREET)))
        except Unfit as unfit:
            raise InputError(f"engine.servers: {url} {unfit}") from None
        except Trouble as trouble:
            advice = f"Set {_LOCAL}, or start a server there so:\n  {needs.command()}"
            raise InputError(f"engine.servers: {url} {trouble}. {advice}") from None

    with ThreadPoolExecutor() as pool:  # in threads, since a notebook's own has an event loop running
        return dict(zip(config.servers, pool.map(greet, config.servers), strict=True))
