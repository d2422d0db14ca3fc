"""Calls to one vLLM server, and whether it suits a run."""

import asyncio
import functools
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from covey.engine.vllm import api as dialect
from covey.engine.vllm.api import ServerCall, ServerSettings

Value = TypeVar("Value")

_SECONDS_TO_CONNECT = 10
_MUST_AGREE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "n_embd", "n_layer", "n_head", "tie_word_embeddings", "rms_norm_eps"),
    "rope_parameters",
)


class Trouble(Exception):
    """A server did not do what it was asked. The message goes on from its name."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unfit(Exception):
    """Asking again will not help. The message goes on from the server's name."""


@dataclass(frozen=True, kw_only=True)
class ServerNeeds:
    model: str
    architecture: dict[str, Any]
    lora_rank: int

    def command(self) -> str:
        """One that starts a server which suits."""
        variables, flags = "VLLM_SERVER_DEV_MODE=1", "--logprobs-mode processed_logprobs --generation-config vllm"
        if self.lora_rank:
            variables += " VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            flags += f" --enable-lora --max-lora-rank {dialect.room_for_rank(self.lora_rank)}"
        return f"{variables} vllm serve {self.model} --host 127.0.0.1 {flags}"


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self._answered = 0.0
        key = os.environ.get("VLLM_API_KEY", "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def ask(self, call: ServerCall, read: Callable[[Any], Value] | None = None) -> Any:
        """A request may queue for as long as others are being answered, so it is silence that times out."""
        started, sending = time.monotonic(), asyncio.ensure_future(self._send(call))
        try:
            while not sending.done():
                if (left := max(started, self._answered) + self._timeout - time.monotonic()) <= 0:
                    raise Trouble(f"answered nothing for {self._timeout:g} s (engine.timeout)")
                await asyncio.wait([sending], timeout=left)
        finally:
            sending.cancel()  # vLLM drops a request whose connection closes
        response, route = sending.result(), call.route.partition("?")[0]
        if response.status_code != httpx.codes.OK:
            raise Trouble(f"answered {route} with {response.status_code}: {_shown(response)}", response.status_code)
        self._answered = time.monotonic()
        try:
            return None if read is None else read(response.json())
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise Trouble(f"answered {route} with something unexpected: {_shown(response)}") from None

    async def _send(self, call: ServerCall) -> httpx.Response:
        """A client a request: httpx's pool slows with the square of its connections. No proxy, and no redirect."""
        timeout = httpx.Timeout(None, connect=_SECONDS_TO_CONNECT)
        try:
            async with httpx.AsyncClient(timeout=timeout, verify=_tls(), trust_env=False) as client:
                return await client.request(call.method, self.url + call.route, json=call.body, headers=self._headers)
        except httpx.HTTPError as error:
            raise Trouble(f"cannot be reached ({str(error).rstrip('.') or type(error).__name__})") from None

    async def settings_for(self, needs: ServerNeeds) -> ServerSettings:
        if not dialect.is_supported(version := await self.ask(dialect.VERSION, lambda body: str(body["version"]))):
            raise Unfit(f"is vLLM {version[:40]}, and Covey works with {dialect.VERSIONS}")
        try:
            models = await self.ask(dialect.MODELS, lambda body: body)
            settings: ServerSettings = await self.ask(
                dialect.SETTINGS, functools.partial(dialect.read_settings, models)
            )
        except Trouble as trouble:
            if trouble.status == httpx.codes.UNAUTHORIZED:
                raise Unfit("wants its key in the environment variable VLLM_API_KEY") from None
            if trouble.status == httpx.codes.NOT_FOUND:
                raise Unfit(f"lacks the routes that load weights. Start it so:\n  {needs.command()}") from None
            raise
        keeps_embeddings = needs.lora_rank and settings.model == needs.model
        if settings.on_cpu and needs.architecture.get("tie_word_embeddings") and not keeps_embeddings:
            raise Unfit(
                "is vLLM's CPU build, which goes on using its old output layer if that is tied to the embeddings, as "
                f"this model's is. Train an adapter on a server of {needs.model}, or leave out engine.servers"
            )
        if fault := _fault_in(settings, needs):
            raise Unfit(f"{fault}. Start it so:\n  {needs.command()}")
        return settings


def _fault_in(settings: ServerSettings, needs: ServerNeeds) -> str | None:
    """The server's own weights do not matter, since they are replaced."""
    architecture = {} if settings.model == needs.model else _architecture_of(settings.model)
    for key in _MUST_AGREE:
        theirs, ours = architecture.get(key), needs.architecture.get(key)
        if None not in (theirs, ours) and theirs != ours:
            return f"serves another model, {settings.model!r}, whose {key} is {theirs} and not {ours}"
    if not settings.samples_logprobs:
        return "gives log-probs that ignore the temperature"
    if settings.has_sampling_defaults:
        return "takes sampling settings from a generation config"
    if settings.lora_rank < needs.lora_rank:
        return f"cannot be sent an adapter of rank {needs.lora_rank}"
    return None


def _architecture_of(model: str) -> dict[str, Any]:
    """A server tells only its model's name. Empty if this machine does not have that model."""
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model, local_files_only=True, trust_remote_code=False).to_dict()
    except (OSError, ValueError):
        return {}


def _shown(response: httpx.Response) -> str:
    return "".join(filter(str.isprintable, response.text[:300]))


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
