"""Everything that depends on the vLLM version: HTTP routes, request fields and response fields."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from covey.engine.protocol import Sampling

OLDEST, NEWEST = (0, 33), (0, 36)  # the `vllm` extra pins the same range
VERSIONS = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
REQUIREMENT = f"vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
CHECKED_TRANSFER = (0, 36)
"""The first version known to zero its weights on request. Without that, a transfer that did nothing would pass."""
RELOADS_TIED_ON_CPU = (0, 36)
"""Before this version, the CPU build keeps its old output layer if that is tied to the embeddings."""
ADAPTER_OPTIONS = (0, 36)
"""The first version known to have the options for adapters on fused experts and on embeddings."""
NCCL_FLAG = """--weight-transfer-config '{"backend": "nccl"}'"""
FLOAT32_HEAD = {"head_dtype": "float32"}
"""Config overrides under which vLLM, like the learner, does not round its logits to 16 bits."""
MAX_STOP_STRINGS = 4  # the default of VLLM_MAX_STOP_STRINGS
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
FREEZE_REQUESTS = ServerCall("POST", "/pause?mode=keep&clear_cache=false")  # `RESET_CACHE` follows the new weights
FINISH_REQUESTS = ServerCall("POST", "/pause?mode=wait")
RESUME = ServerCall("POST", "/resume")
ZERO_WEIGHTS = ServerCall("POST", "/weight_checker", {"action": "reset"})
WORLD_SIZE = ServerCall("GET", "/get_world_size")
OPEN_IPC = ServerCall("POST", "/init_weight_transfer_engine", {"init_info": {"packed": False}})
START_UPDATE = ServerCall("POST", "/start_weight_update")
FINISH_UPDATE = ServerCall("POST", "/finish_weight_update")


def open_nccl(unique_id: bytes, size: int) -> ServerCall:
    """Have the server's workers join an NCCL group, after the sender at rank 0."""
    group = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "rank_offset": 1, "world_size": size}
    return ServerCall("POST", OPEN_IPC.route, {"init_info": group | {"packed": False}})


def send_weights(tensors: Mapping[str, Any], **handles: str) -> ServerCall:
    """Announce the tensors that the server is to receive next, in order."""
    described = {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
    return ServerCall("POST", "/update_weights", {"update_info": described | handles})


def set_label(label: str) -> ServerCall:
    return ServerCall("POST", "/update_weight_version", {"new_version": label})


def load_weights(folder: str) -> ServerCall:
    return ServerCall("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})


def load_adapter(folder: str, fused_experts: bool) -> ServerCall:
    body = {"lora_name": ADAPTER, "lora_path": folder, "load_inplace": True}
    return ServerCall("POST", "/v1/load_lora_adapter", body | adapter_layout(fused_experts))


def adapter_layout(fused_experts: bool) -> dict[str, bool]:
    """Return the request field that declares PEFT's layout of an adapter on experts, stacked in one tensor."""
    return {"is_3d_lora_weight": True} if fused_experts else {}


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


def stop_fields(sampling: Sampling) -> dict[str, Any]:
    """Return the fields with which a server ends a response at the token that completes a stop string."""
    if sampling.stop_strings is None:
        return {}
    return {
        "stop": list(sampling.stop_strings.strings[:MAX_STOP_STRINGS]),
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


class CompletionResponse(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    labels: list[str | None]
    """Per token, the label of the weights that sampled it, or None if the server gave none."""
    met_stop_string: bool


def read_completion(body: Any) -> CompletionResponse:
    [choice] = body["choices"]
    token_ids, logprobs = list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"]))
    labels: list[str | None] = [None] * len(token_ids)
    for span in choice["weight_versions"] or ():
        for index in range(len(labels))[span["start"] : span["end"]]:
            labels[index] = str(span["version"])
    return CompletionResponse(token_ids, logprobs, labels, isinstance(choice.get("stop_reason"), str))


def score_prompt(model: str, ids: Sequence[int]) -> ServerCall:
    """Ask for the log-probs of given tokens. vLLM always samples at least one more, which is discarded."""
    return complete(model, ids, {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0})


def read_prompt_logprobs(ids: Sequence[int], body: Any) -> list[float]:
    """Return the log-prob of every token of `ids` but the first, which has none."""
    [choice] = body["choices"]
    entries = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
    return [float(entry[str(token)]["logprob"]) for token, entry in entries]


def tokenize(model: str, text: str) -> ServerCall:
    return ServerCall("POST", "/tokenize", {"model": model, "prompt": text, "add_special_tokens": False})


def read_tokens(body: Any) -> list[int]:
    return list(map(int, body["tokens"]))


def detokenize(model: str, ids: Sequence[int]) -> ServerCall:
    return ServerCall("POST", "/detokenize", {"model": model, "tokens": list(ids)})


def read_text(body: Any) -> str:
    return str(body["prompt"])


def read_contexts(body: Any) -> dict[str, int]:
    """Return the context length of each model that a server has, by name. An adapter has that of the base model."""
    models = body["data"]
    return {str(model["id"]): int(model.get("max_model_len") or models[0]["max_model_len"]) for model in models}


def read_world_size(body: Any) -> int:
    return int(body["world_size"])


def read_success(body: Any) -> bool:
    return bool(body["success"])


def read_label(body: Any) -> str:
    return str(body["weight_version"])


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings that a vLLM server was started with."""

    version: tuple[int, ...]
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
    adapts_embeddings: bool
    rounds_logits: bool
    has_tokenizer: bool
    loads_towers: bool
    """Whether it holds a multimodal model's encoders as well as its text model."""
    transfer: str | None
    """Its weight transfer backend."""


def read_settings(version: str, models: Any, info: Any) -> ServerSettings:
    model, lora = info["vllm_config"]["model_config"], info["vllm_config"]["lora_config"]
    takes_adapters = lora is not None and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
    multimodal, transfer = model.get("multimodal_config"), info["vllm_config"].get("weight_transfer_config")
    head = model.get("hf_overrides", {}).get("head_dtype", model["dtype"])
    return ServerSettings(
        version=release_of(version),
        name=models["data"][0]["id"],
        model=str(model["model"]),
        dtype=model["dtype"].removeprefix("torch."),
        on_cpu=info["vllm_config"]["device_config"]["device"] == "cpu",
        context=int(models["data"][0]["max_model_len"]),
        samples_logprobs=model["logprobs_mode"] == "processed_logprobs",
        has_sampling_defaults=model["generation_config"] != "vllm" or bool(model["override_generation_config"]),
        lora_rank=int(lora["max_lora_rank"]) if takes_adapters else 0,
        adapts_embeddings=bool(lora and (lora.get("enable_embedding_modules", True) or lora["target_modules"])),
        rounds_logits="float32" not in head and "float32" not in model["dtype"],
        has_tokenizer=not model.get("skip_tokenizer_init"),
        loads_towers=bool(multimodal and not multimodal["language_model_only"]),
        transfer=transfer and transfer["backend"],
    )


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_supported(version: str) -> bool:
    return OLDEST <= release_of(version) <= NEWEST


def targets_embeddings(lora_targets: str | Sequence[str]) -> bool:
    """Return whether `model.lora_targets` names an input or output embedding, which vLLM skips by default."""
    return not isinstance(lora_targets, str) and any(re.search("embed|lm_head|wte", name) for name in lora_targets)


def supported_lora_rank(rank: int) -> int:
    """Return the smallest `max_lora_rank` that vLLM accepts and that fits an adapter of this rank."""
    return next(supported for supported in LORA_RANKS if supported >= rank)
