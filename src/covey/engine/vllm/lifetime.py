"""Starts and stops in-process vLLM, protecting the global state that it would otherwise change."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import distributed

from covey.engine.config import EngineConfig
from covey.engine.vllm import api
from covey.errors import EngineError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.placement import Placement, placement_for
from covey.utils.distributed import Ranks

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_AUTO_MAX_MODEL_LEN = -1


def start_llm(config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks) -> Any:
    """Create a `vllm.LLM`. `engine.options` overrides the defaults, but not the settings that Covey relies on."""
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that weights are handed over as tensors
    defaults = {
        "dtype": str(_dtype(placement_for(model, model_info.architecture), model.lora_rank)).removeprefix("torch."),
        "max_model_len": _AUTO_MAX_MODEL_LEN,
        "use_tqdm_on_load": False,
    }
    overrides: Any = config.options.get("hf_overrides", {})
    fixed = {
        "model": model_info.base,
        "revision": model_info.revision,
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "gpu_memory_utilization": config.memory_share,
        "distributed_executor_backend": "uni" if ranks.size == 1 else "external_launcher",
    }
    if model_info.multimodal:
        fixed["language_model_only"] = True
    torch.cuda.empty_cache()
    try:
        with _keeping_random_states(), redirect_stdout(sys.stderr):
            from vllm import LLM
            from vllm.platforms import current_platform

            logging.getLogger("vllm.renderers.base").addFilter(_is_relevant)
            fixed["hf_overrides"] = api.FLOAT32_HEAD | overrides
            if model.lora_rank:
                fixed |= {"enable_lora": True, "max_lora_rank": api.supported_lora_rank(model.lora_rank)}
            if model.lora_rank and installed_release() >= api.ADAPTER_OPTIONS:
                defaults["enable_mixed_moe_lora_format"] = True  # a dense model ignores it
                defaults["enable_lora_embedding_modules"] = api.targets_embeddings(model.lora_targets)
            fixed["enable_sleep_mode"] = current_platform.is_sleep_mode_available()
            return LLM(**defaults | config.options | fixed)
    except Exception as error:
        raise EngineError(f"vLLM did not start (see engine.memory_share and engine.options): {error}") from error


def installed_release() -> tuple[int, ...]:
    import vllm

    return api.release_of(vllm.__version__)


def _dtype(placement: Placement, lora_rank: int) -> torch.dtype:
    """Return the learner's precision, unless vLLM's adapter kernels, which need 16 bits on a GPU, cannot take it."""
    if not lora_rank or placement.low_precision or placement.device.type != "cuda":
        return placement.precision
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def stop_llm(llm: Any, ranks: Ranks) -> None:
    if ranks.size > 1 and sys.exc_info()[0] is not None:
        return  # destroying vLLM's process groups could wait for ranks that have not failed
    with _keeping_the_process_group() if ranks.size > 1 else nullcontext():
        llm.llm_engine.engine_core.shutdown()


def _is_relevant(record: logging.LogRecord) -> bool:
    """Filter out the traceback from vLLM's chat template warm-up, which always fails without a tokenizer."""
    return record.msg != "Chat template warmup failed"


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Restore the global random generators, which vLLM seeds identically in every run and on every rank."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def _keeping_the_process_group() -> Iterator[None]:
    """Stop vLLM's shutdown from destroying the default process group, which the ranks still use."""
    destroy = distributed.destroy_process_group
    distributed.destroy_process_group = lambda group=None: None if group is None else destroy(group)
    try:
        yield
    finally:
        distributed.destroy_process_group = destroy
