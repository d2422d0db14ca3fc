"""An HTTP client for one vLLM server, and checks that the server suits a run."""

import asyncio
import functools
import json
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from covey.engine.vllm import api
from covey.engine.vllm.api import ServerCall, ServerSettings
from covey.redaction import redact_known, remember_secrets

Value = TypeVar("Value")

_CONNECT_SECONDS = 10
_ARCHITECTURE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "n_embd", "n_layer", "n_head", "tie_word_embeddings", "rms_norm_eps"),
    "rope_parameters",
)


class TransientServerError(Exception):
    """A request failed and may be retried. The message is a predicate, to follow the server's name."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnusableServerError(Exception):
    """The server cannot be used, so retrying is pointless. The message follows the server's name."""


@dataclass(frozen=True, kw_only=True)
class ServerRequirements:
    """What a run requires of a server."""

    model: str
    architecture: dict[str, Any]
    lora_rank: int
    adapts_embeddings: bool = False
    multimodal: bool = False

    def command(self) -> str:
        """Return a shell command that starts a suitable server."""
        variables, flags = "VLLM_SERVER_DEV_MODE=1", "--logprobs-mode processed_logprobs --generation-config vllm"
        flags += f" --hf-overrides '{json.dumps(api.FLOAT32_HEAD)}'" + " --language-model-only" * self.multimodal
        if not self.lora_rank:
            flags += f" {api.NCCL_FLAG}"
        else:
            variables += " VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            flags += f" --enable-lora --max-lora-rank {api.supported_lora_rank(self.lora_rank)}"
            flags += " --enable-lora-embedding-modules" * self.adapts_embeddings
            if "num_experts_per_tok" in self.architecture.get("text_config", self.architecture):
                flags += " --enable-mixed-moe-lora-format"
        return f"{variables} vllm serve {self.model} --host 127.0.0.1 {flags}"


class Connection:
    """Sends requests to one server, with the key in `key_variable` if that is set. Messages name `timeout_key`."""

    def __init__(
        self, url: str, timeout: float, key_variable: str = "VLLM_API_KEY", timeout_key: str = "engine.timeout"
    ) -> None:
        self.url, self._timeout, self._timeout_key = url, timeout, timeout_key
        self._last_response_time = 0.0
        key = os.environ.get(key_variable, "").strip()
        remember_secrets({"api_key": key})  # an error may quote the request
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def request(self, call: ServerCall, read: Callable[[Any], Value] | None = None) -> Any:
        """Send a request and parse its JSON body with `read`.

        It times out only if the server answers no request at all for `timeout` seconds, because requests may queue.
        """
        started, sending = time.monotonic(), asyncio.ensure_future(self._send(call))
        try:
            while not sending.done():
                if (left := max(started, self._last_response_time) + self._timeout - time.monotonic()) <= 0:
                    raise TransientServerError(f"answered nothing for {self._timeout:g} s ({self._timeout_key})")
                await asyncio.wait([sending], timeout=left)
        finally:
            sending.cancel()  # vLLM drops a request whose connection closes
        response, route = sending.result(), call.route.partition("?")[0]
        if response.status_code != httpx.codes.OK:
            raise TransientServerError(
                f"answered {route} with {response.status_code}: {_excerpt(response)}", response.status_code
            )
        self._last_response_time = time.monotonic()
        try:
            return None if read is None else read(response.json())
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise TransientServerError(f"answered {route} with something unexpected: {_excerpt(response)}") from None

    async def _send(self, call: ServerCall) -> httpx.Response:
        """Use one client per request, as httpx's pool is quadratic in its connections. No proxies or redirects."""
        timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
        try:
            async with httpx.AsyncClient(timeout=timeout, verify=_tls(), trust_env=False) as client:
                return await client.request(call.method, self.url + call.route, json=call.body, headers=self._headers)
        except httpx.HTTPError as error:
            raise TransientServerError(
                f"cannot be reached ({str(error).rstrip('.') or type(error).__name__})"
            ) from None

    async def checked_settings(self, requirements: ServerRequirements) -> ServerSettings:
        """Return the server's settings, or raise `UnusableServerError` if they do not meet the requirements."""
        if not api.is_supported(version := await self.request(api.VERSION, lambda body: str(body["version"]))):
            raise UnusableServerError(f"is vLLM {version[:40]}, and Covey works with {api.VERSIONS}")
        try:
            models = await self.request(api.MODELS, lambda body: body)
            settings: ServerSettings = await self.request(
                api.SETTINGS, functools.partial(api.read_settings, version, models)
            )
        except TransientServerError as error:
            if error.status == httpx.codes.UNAUTHORIZED:
                raise UnusableServerError("wants its key in the environment variable VLLM_API_KEY") from None
            if error.status == httpx.codes.NOT_FOUND:
                raise UnusableServerError(
                    f"lacks the routes that load weights. Start it with:\n  {requirements.command()}"
                ) from None
            raise
        keeps_embeddings = requirements.lora_rank and settings.model == requirements.model
        stale_head = settings.on_cpu and settings.version < api.RELOADS_TIED_ON_CPU
        if stale_head and requirements.architecture.get("tie_word_embeddings") and not keeps_embeddings:
            raise UnusableServerError(
                "is vLLM's CPU build, which goes on using its old output layer if that is tied to the embeddings, as "
                f"this model's is. Train an adapter on a server of {requirements.model}, or leave out engine.servers"
            )
        if mismatch := _mismatch(settings, requirements):
            raise UnusableServerError(f"{mismatch}. Start it with:\n  {requirements.command()}")
        return settings


def _mismatch(settings: ServerSettings, requirements: ServerRequirements) -> str | None:
    """Describe the first unmet requirement, if any. The server's weights do not matter, as they are replaced."""
    architecture = {} if settings.model == requirements.model else _architecture_of(settings.model)
    for key in _ARCHITECTURE_KEYS:
        theirs, ours = architecture.get(key), requirements.architecture.get(key)
        if None not in (theirs, ours) and theirs != ours:
            return f"serves another model, {settings.model!r}, whose {key} is {theirs} and not {ours}"
    if not settings.samples_logprobs:
        return "gives log-probs that ignore the temperature"
    if settings.has_sampling_defaults:
        return "takes sampling settings from a generation config"
    if settings.lora_rank < requirements.lora_rank:
        return f"cannot be sent an adapter of rank {requirements.lora_rank}"
    if requirements.lora_rank and settings.dtype == "float32" and not settings.on_cpu:
        return "computes in float32, and vLLM's adapter kernels take only 16 bits (see --dtype)"
    if requirements.adapts_embeddings and not settings.adapts_embeddings:
        return "would ignore an adapter's embeddings"
    if settings.loads_towers and requirements.multimodal:
        return "holds the model's image or audio encoders, whose weights Covey does not send"
    return None


def _architecture_of(model: str) -> dict[str, Any]:
    """Return the config of the model that a server names, or an empty dict if it is not on this machine."""
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model, local_files_only=True, trust_remote_code=False).to_dict()
    except (OSError, ValueError):
        return {}


def _excerpt(response: httpx.Response) -> str:
    return "".join(filter(str.isprintable, redact_known(response.text[:10_000])[:300]))


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
