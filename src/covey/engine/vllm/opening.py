"""Checks that vLLM can serve a run before any weights are loaded, and then starts the engine."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from urllib.parse import urlsplit

from covey.engine.config import EngineConfig
from covey.engine.protocol import Engine
from covey.engine.vllm import api
from covey.engine.vllm.connection import Connection, ServerRequirements, TransientServerError, UnusableServerError
from covey.engine.vllm.store import is_in_use, store_id_of
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.utils.distributed import Ranks

Start = Callable[[], Engine]
Warn = Callable[[str], None]

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_INSPECT_SECONDS = 120  # the first /server_info is slow, because it lists the installed packages
_LOCAL = 'engine.name = "local"'


def prepare_vllm(config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks, warn: Warn) -> Start:
    """Validate the settings and any servers, and return a function that starts the engine.

    The engine needs a call to `update_weights` before it can generate.
    """
    ranks.run_on_all(lambda: _check(config, model, model_info, ranks))
    if not config.servers:
        return partial(_embedded, config, model, model_info, ranks, warn)
    requirements = ServerRequirements(
        model=model_info.base,
        architecture=model_info.architecture.to_dict(),
        lora_rank=model.lora_rank,
        adapts_embeddings=bool(model.lora_rank) and api.targets_embeddings(model.lora_targets),
        multimodal=model_info.multimodal,
    )
    servers = ranks.run_on_all(lambda: _inspect_servers(config, requirements))[0]
    for url in (url for url, settings in servers.items() if settings.rounds_logits):
        warn(
            f"{url} rounds its logits to 16 bits, which adds to sampler_gap. Start it with:\n  {requirements.command()}"
        )
    return partial(_remote, config, servers, requirements, model_info.context, ranks, warn)


def _embedded(config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks, warn: Warn) -> Engine:
    from covey.engine.vllm.embedded import EmbeddedEngine

    return EmbeddedEngine(config, model, model_info, ranks, warn)


def _remote(
    config: EngineConfig,
    servers: dict[str, api.ServerSettings],
    requirements: ServerRequirements,
    context: int | None,
    ranks: Ranks,
    warn: Warn,
) -> Engine:
    from covey.engine.vllm.remote import RemoteEngine

    return RemoteEngine(config, servers, requirements, context, ranks, warn)


def _check(config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks) -> None:
    if model.lora_rank > api.LORA_RANKS[-1]:
        raise InputError(f"model.lora_rank: vLLM takes adapters up to rank {api.LORA_RANKS[-1]}")
    if model_info.processor is not None:
        raise InputError(
            f"engine.name: this job gives {model_info.name} images, and vLLM is sent only token ids, "
            f"which do not hold an image; set {_LOCAL}"
        )
    if not config.servers:
        if model.device.startswith("cuda:") and int(model.device.removeprefix("cuda:")):
            raise InputError("model.device: vLLM takes the first GPU, so choose one with CUDA_VISIBLE_DEVICES instead")
        _check_package()
    _check_folder(config, ranks)


def _check_package() -> None:
    remedies = f"run `pip install '{api.REQUIREMENT}'`, name servers in engine.servers, or set {_LOCAL}"
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise InputError(f"engine.name: vLLM is not installed; {remedies}") from None
    if not api.is_supported(version):
        raise InputError(f"engine.name: Covey works with vLLM {api.VERSIONS}, not {version}; {remedies}")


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


def _inspect_servers(config: EngineConfig, requirements: ServerRequirements) -> dict[str, api.ServerSettings]:
    async def inspect(connection: Connection) -> api.ServerSettings:
        settings = await connection.checked_settings(requirements)
        store_id = store_id_of(await connection.request(api.LABEL, api.read_label))
        if store_id is not None and is_in_use(config.weights_folder, store_id):
            raise UnusableServerError(
                f"holds the weights of a run that is still going; start another server, or set {_LOCAL}"
            )
        return settings

    def inspect_url(url: str) -> api.ServerSettings:
        try:
            return asyncio.run(inspect(Connection(url, _INSPECT_SECONDS)))
        except UnusableServerError as error:
            raise InputError(f"engine.servers: {url} {error}") from None
        except TransientServerError as error:
            advice = f"Set {_LOCAL}, or start a server there with:\n  {requirements.command()}"
            raise InputError(f"engine.servers: {url} {error}. {advice}") from None

    with ThreadPoolExecutor() as pool:  # use threads, because a notebook's main thread already runs an event loop
        return dict(zip(config.servers, pool.map(inspect_url, config.servers), strict=True))
