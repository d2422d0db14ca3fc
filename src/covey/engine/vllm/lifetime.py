"""Starting and stopping vLLM in this process, which it takes to be its own."""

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
from covey.engine.vllm import api as dialect
from covey.errors import EngineError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.placement import placement_for
from covey.utils.distributed import Ranks

_UNLESS_SET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_AS_MUCH_AS_FITS = -1


def start_llm(config: EngineConfig, model: ModelConfig, source: ModelInfo, ranks: Ranks) -> Any:
    for name, value in _UNLESS_SET.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that weights are handed over as tensors
    defaults = {
        "dtype": str(placement_for(model).precision).removeprefix("torch."),
        "max_model_len": _AS_MUCH_AS_FITS,
        "use_tqdm_on_load": False,
    }
    fixed = {
        "model": source.base,
        "revision": source.revision,
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "gpu_memory_utilization": config.memory_share,
        "distributed_executor_backend": "uni" if ranks.size == 1 else "external_launcher",
    }
    if model.lora_rank:
        fixed |= {"enable_lora": True, "max_lora_rank": dialect.room_for_rank(model.lora_rank)}
    torch.cuda.empty_cache()
    try:
        with _keeping_random_states(), redirect_stdout(sys.stderr):
            from vllm import LLM
            from vllm.platforms import current_platform

            logging.getLogger("vllm.renderers.base").addFilter(_is_news)
            fixed["enable_sleep_mode"] = current_platform.is_sleep_mode_available()
            return LLM(**defaults | config.options | fixed)
    except Exception as error:
        raise EngineError(f"vLLM did not start (see engine.memory_share and engine.options): {error}") from error


def stop_llm(llm: Any, ranks: Ranks) -> None:
    with _keeping_the_process_group() if ranks.size > 1 else nullcontext():
        llm.llm_engine.engine_core.shutdown()


def _is_news(record: logging.LogRecord) -> bool:
    """vLLM tries a chat template although it was told to load no tokenizer, and shows that failure's traceback."""
    return record.msg != "Chat template warmup failed"


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """vLLM seeds the global generators, alike in every run and rank, and a user's environment may draw from them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def _keeping_the_process_group() -> Iterator[None]:
    """Besides its own groups, vLLM destroys the default one, which is the ranks'."""
    destroy = distributed.destroy_process_group
    distributed.destroy_process_group = lambda group=None: None if group is None else destroy(group)
    try:
        yield
    finally:
        distributed.destroy_process_group = destroy
