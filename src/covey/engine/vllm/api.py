"""Everything that depends on the vLLM version: HTTP routes, request fields and response fields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from covey.engine.protocol import Sampling

OLDEST, NEWEST = (0, 33), (0, 35)  # the `vllm` extra pins the same range
VERSIONS = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
REQUIREMENT = f"vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
ADAPTER = "covey"
"""The name under which a server holds the adapter."""


class ServerCall(NamedTuple):
    method: str
    route: str
    body: Mapping[str, Any] | None = None


VERSION = ServerCall("GET", "/version")
MODELS = ServerCall("GET", "/v1/models")
SETTINGS = ServerCall("GET", "/server_info?config_format=json")
LABEL = ServerCall("GET", "/weight_info")
RESET_CACHE = ServerCall("POST", "/reset_prefix_cache?reset_running_requests=true")


def set_label(label: str) -> ServerCall:
    return ServerCall("POST", "/update_weight_version", {"new_version": label})


def load_weights(folder: str) -> ServerCall:
    return ServerCall("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})


def load_adapter(folder: str) -> ServerCall:
    return ServerCall(
        "POST", "/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": folder, "load_inplace": True}
    )


def complete(model: str, prompt: Sequence[int], fields: Mapping[str, Any]) -> ServerCall:
    returned = {"return_token_ids": True, "return_tokens_as_token_ids": True, "return_weight_versions": True}
    return ServerCall("POST", "/v1/completions", {"model": model, "prompt": list(prompt), **fields, **returned})


def sampling_fields(sampling: Sampling, seed: int, limit: int) -> dict[str, Any]:
    """Return the sampling parameters of one response.

    Each response is its own request, because with `n` above 1 vLLM derives the seeds itself. Only Covey's stop ids end
    a response.
    """
    return {
        "seed": seed,
        "max_tokens": limit,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop_token_ids": sorted(sampling.stop_ids),
        "ignore_eos": True,
        "watermarking": False,
        "logprobs": 0,
    }


class CompletionResponse(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    labels: set[str]
    """The labels of all the weight versions that sampled one of its tokens."""


def read_completion(body: Any) -> CompletionResponse:
    [choice] = body["choices"]
    labels = {span["version"] for span in choice["weight_versions"] or ()}
    return CompletionResponse(
        list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"])), labels
    )


def read_success(body: Any) -> bool:
    return bool(body["success"])


def read_label(body: Any) -> str:
    return str(body["weight_version"])


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings that a vLLM server was started with."""

    name: str
    model: str
    """The hub name or folder that it loaded."""
    dtype: str
    on_cpu: bool
    context: int
    samples_logprobs: bool
    has_sampling_defaults: bool
    lora_rank: int
    """The highest adapter rank that it accepts, or 0 if it accepts no adapters."""


def read_settings(models: Any, info: Any) -> ServerSettings:
    model, lora = info["vllm_config"]["model_config"], info["vllm_config"]["lora_config"]
    takes_adapters = lora is not None and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
    return ServerSettings(
        name=models["data"][0]["id"],
        model=str(model["model"]),
        dtype=model["dtype"].removeprefix("torch."),
        on_cpu=info["vllm_config"]["device_config"]["device"] == "cpu",
        context=int(models["data"][0]["max_model_len"]),
        samples_logprobs=model["logprobs_mode"] == "processed_logprobs",
        has_sampling_defaults=model["generation_config"] != "vllm" or bool(model["override_generation_config"]),
        lora_rank=int(lora["max_lora_rank"]) if takes_adapters else 0,
    )


def is_supported(version: str) -> bool:
    return OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST


def supported_lora_rank(rank: int) -> int:
    """Return the smallest `max_lora_rank` that vLLM accepts and that fits an adapter of this rank."""
    return next(supported for supported in LORA_RANKS if supported >= rank)
