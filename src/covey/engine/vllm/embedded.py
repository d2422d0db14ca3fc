"""Colocated vLLM: one engine per rank, in this process. It sleeps while the learner uses the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch

from covey.engine.config import EngineConfig
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.vllm import api
from covey.engine.vllm.base import IN_FLIGHT, as_completion, check_context_length, generate_in
from covey.engine.vllm.lifetime import start_llm, stop_llm
from covey.engine.vllm.store import WeightStore
from covey.engine.vllm.weights import adapter_weights, drain, full_weights, write_adapter
from covey.errors import EngineError, RunError
from covey.model.config import ModelConfig
from covey.model.info import ModelInfo
from covey.model.policy import Policy
from covey.utils.distributed import Ranks

_WEIGHTS = frozenset({"weights"})
_MEMORY = _WEIGHTS | {"kv_cache"}


class EmbeddedEngine:
    """An `Engine` on in-process vLLM. Full weights are passed as tensors, and adapters through a folder."""

    exact = False

    def __init__(self, config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks) -> None:
        self.version, self.max_responses = 0, IN_FLIGHT
        self._context, self._ranks = model_info.context, ranks
        self._llm = start_llm(config, model, model_info, ranks)
        self._store = WeightStore(config.weights_folder) if model.lora_rank else None
        self._adapter: Any = None
        self._numbers = count(1)
        self._asleep: frozenset[str] = frozenset()
        self.rest()

    def update_weights(self, version: int, policy: Policy) -> None:
        # The KV cache stays asleep for now, because gathering sharded weights needs memory.
        self._ranks.run_on_all(lambda: self._wake(_WEIGHTS))
        dtype = self._llm.llm_engine.model_config.dtype
        weights = full_weights(policy, dtype) if self._store is None else adapter_weights(policy, dtype)
        with _as_engine_error("take the new weights"):
            try:
                if self._store is None:
                    self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
                    self._llm.apply_model(_repack_output_layer)
                else:
                    write_adapter(weights, policy, folder := self._store.path / f"adapter-{next(self._numbers)}")
                    self._swap_adapter(str(folder))
                    self._store.keep_only([str(folder)])
            finally:
                drain(weights)  # the other ranks are gathering them too
        self._wake(_MEMORY)
        if not self._llm.reset_prefix_cache():
            raise EngineError("vLLM would not reset its prefix cache, which holds what the old weights computed")
        self.version = version

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return generate_in(self.session(sampling), requests, sampling, self._context)

    def session(self, sampling: Sampling) -> Session:
        self._wake(_MEMORY)
        return _Session(self._llm.llm_engine, self._adapter, sampling)

    def rest(self) -> None:
        """Free the GPU. Sleep level 1 keeps the weights in host memory, since no update may precede waking."""
        if not self._asleep:
            with _as_engine_error("go to sleep"):
                self._llm.sleep(level=1)
            self._asleep = _MEMORY

    def close(self) -> None:
        if self._store is not None:
            self._store.remove()
        if self._llm is not None:
            with suppress(EngineError):
                self._wake(_MEMORY)  # on CUDA, freeing memory that sleeps would unmap it twice
            llm, self._llm = self._llm, None
            stop_llm(llm, self._ranks)

    def _wake(self, wanted: frozenset[str]) -> None:
        if tags := sorted(wanted & self._asleep):
            torch.cuda.empty_cache()  # torch's allocator still holds what the learner freed
            with _as_engine_error("wake (if it lacks memory, lower engine.memory_share)"):
                self._llm.wake_up(tags)
            self._asleep -= wanted

    def _swap_adapter(self, folder: str) -> None:
        """Replace the adapter. It gets a new id, because vLLM does not reload an id that it knows."""
        from vllm.lora.request import LoRARequest

        engine, number = self._llm.llm_engine, 1
        if self._adapter is not None:
            engine.remove_lora(self._adapter.lora_int_id)
            number += self._adapter.lora_int_id
        self._adapter = LoRARequest(f"{api.ADAPTER}-{number}", number, folder)
        engine.add_lora(self._adapter)


class _Session:
    """A `Session` that relies on vLLM's prefix cache to reuse group prompts and earlier turns."""

    def __init__(self, engine: Any, adapter: Any, sampling: Sampling) -> None:
        self._engine, self._adapter, self._sampling = engine, adapter, sampling
        self._open: dict[int, tuple[Sampling, int]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def submit(
        self, episode: int, context: tuple[int, ...], seed: int, limit: int, sampling: Sampling | None = None
    ) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        context_length = self._engine.model_config.max_model_len
        check_context_length(
            context_length, context, limit, "vLLM", "engine.memory_share or engine.options.max_model_len"
        )
        sampling = sampling or self._sampling
        fields = api.sampling_fields(sampling, seed, limit)
        with _as_engine_error("take a request"):
            settings = SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
            prompt = {"type": "token", "prompt_token_ids": list(context)}
            self._engine.add_request(str(episode), prompt, settings, lora_request=self._adapter)
        self._open[episode] = sampling, limit

    def advance(self) -> list[tuple[int, Completion]]:
        with _as_engine_error("sample"):
            results = self._engine.step()
        return [self._ended(result) for result in results if result.finished]

    def release(self, episode: int) -> None:
        """Do nothing: vLLM evicts its own cache."""

    def _ended(self, result: Any) -> tuple[int, Completion]:
        episode, [output] = int(result.request_id), result.outputs
        logprobs = [
            candidates[token].logprob
            for token, candidates in zip(output.token_ids, output.logprobs or (), strict=False)
        ]
        completion = as_completion(list(output.token_ids), logprobs, *self._open.pop(episode))
        if completion is None:
            raise EngineError(f"vLLM broke off a response, and gave the reason {output.finish_reason!r}")
        return episode, completion


def _repack_output_layer(model: Any) -> None:
    """Refresh the packed copy of a tied output layer, which vLLM's CPU build does not do when weights reload."""
    if (head := getattr(model, "lm_head", None)) is not None and head.weight.is_cpu:
        head.quant_method.process_weights_after_loading(head)


@contextmanager
def _as_engine_error(action: str) -> Iterator[None]:
    """Convert any vLLM exception to `EngineError`, so that the run still saves the learner's weights."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise EngineError(f"vLLM could not {action}: {type(error).__name__}: {error}") from error
