"""Colocated vLLM: one engine per rank, in this process. It sleeps while the learner uses the GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch

from covey.engine.config import EngineConfig
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.vllm import api
from covey.engine.vllm.base import (
    IN_FLIGHT,
    PROBE_PROMPTS,
    PROBE_SAMPLING,
    as_completion,
    check_context_length,
    generate_in,
    probe_disagreement,
)
from covey.engine.vllm.lifetime import installed_release, start_llm, stop_llm
from covey.engine.vllm.store import WeightStore
from covey.engine.vllm.weights import (
    adapter_weights,
    adapts_fused_experts,
    drain,
    full_weights,
    write_adapter,
    write_full,
)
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

    def __init__(
        self, config: EngineConfig, model: ModelConfig, model_info: ModelInfo, ranks: Ranks, warn: Callable[[str], None]
    ) -> None:
        self.version, self.max_responses = 0, IN_FLIGHT
        self._context, self._ranks, self._warn = model_info.context, ranks, warn
        self._llm = start_llm(config, model, model_info, ranks)
        self._store = WeightStore(config.weights_folder)
        self._adapter: Any = None
        self._numbers = count(1)
        self._asleep: frozenset[str] = frozenset()
        self._is_lora, self._has_weights, self._use_files = bool(model.lora_rank), True, False
        self._is_first_update = True
        # The first full weights are the checkpoint's, unless a saved adapter has been merged into them.
        self._checkpoint_logprobs = None if self._is_lora or model_info.adapter else self._probe()
        self.rest(updating=True)

    def update_weights(self, version: int, policy: Policy) -> None:
        if self._is_first_update and not self._is_lora:
            self._load_and_verify(policy)
        else:
            self._load(policy, self._use_files)
        self._is_first_update, self.version = False, version

    def interrupt(self) -> None:
        """Do nothing: it never samples beside the learner."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return generate_in(self.session(sampling), requests, sampling, self._context)

    def session(self, sampling: Sampling) -> Session:
        assert self._has_weights, "update_weights must follow rest(updating=True)"
        self._wake(_MEMORY)
        return _Session(self._llm.llm_engine, self._adapter, self.version, sampling)

    def rest(self, updating: bool = False) -> None:
        """Free the GPU. Sleep level 1 moves the weights to host memory, and level 2 drops them."""
        if not self._asleep:
            self._has_weights = self._is_lora or not updating
            with _as_engine_error("go to sleep"):
                self._llm.sleep(level=1 if self._has_weights else 2)
            self._asleep = _MEMORY

    def close(self) -> None:
        self._store.remove()
        if self._llm is not None:
            with suppress(EngineError):
                self._wake(_MEMORY)  # on CUDA, freeing memory that sleeps would unmap it twice
            llm, self._llm = self._llm, None
            stop_llm(llm, self._ranks)

    def _load(self, policy: Policy, through_files: bool) -> None:
        # The KV cache stays asleep for now, because gathering sharded weights needs memory.
        self._ranks.run_on_all(lambda: self._wake(_WEIGHTS))
        dtype = self._llm.llm_engine.model_config.dtype
        weights = adapter_weights(policy, dtype) if self._is_lora else full_weights(policy, dtype)
        folder = self._store.path / f"weights-{next(self._numbers)}"
        with _as_engine_error("take the new weights"):
            try:
                if self._is_lora:
                    write_adapter(weights, policy, folder)
                    self._swap_adapter(str(folder), adapts_fused_experts(policy))
                elif through_files:
                    write_full(weights, folder)
                    self._reload(weights_path=str(folder))
                else:
                    self._reload(weights_iterator=weights)
            finally:
                drain(weights)  # the other ranks are gathering them too
        self._store.keep_only([str(folder)] if self._is_lora else [])
        self._has_weights = True
        self._wake(_MEMORY)
        if not self._llm.reset_prefix_cache():
            raise EngineError("vLLM would not reset its prefix cache, which holds what the old weights computed")

    def _reload(self, **source: Any) -> None:
        self._llm.collective_rpc("reload_weights", kwargs=source)
        if installed_release() < api.RELOADS_TIED_ON_CPU:
            self._llm.apply_model(_repack_output_layer)

    def _load_and_verify(self, policy: Policy) -> None:
        """Load the first weights from memory, and check them by their log-probs. If that fails, all ranks use files."""

        def logprobs_after_loading(through_files: bool) -> list[float]:
            self._load(policy, through_files)
            return self._probe()

        def fault(through_files: bool) -> str | None:
            try:
                self._ranks.run_on_all(self._zero_weights)
                return probe_disagreement(expected, logprobs_after_loading(through_files))
            except RunError as error:
                return str(error)

        expected = self._checkpoint_logprobs or self._ranks.run_on_all(lambda: logprobs_after_loading(True))[0]
        if reason := next(filter(None, self._ranks.gather(fault(False))), None):
            self._warn(f"vLLM gets its weights through files, which is slower. When given them in memory, {reason}")
            self._use_files = True
            if reason := next(filter(None, self._ranks.gather(fault(True))), None):
                raise EngineError(
                    f'vLLM cannot reload this model, even from files: {reason}; set engine.name = "local"'
                )

    def _zero_weights(self) -> None:
        """Erase vLLM's weights, so that any that a transfer leaves out will show."""
        self._wake(_WEIGHTS)
        if installed_release() >= api.CHECKED_TRANSFER:
            with _as_engine_error("erase its weights"):
                self._llm.collective_rpc("reset_weights")

    def _probe(self) -> list[float]:
        requests = [Request(prompt_ids=prompt, seeds=(0,)) for prompt in PROBE_PROMPTS]
        return [completion.logprobs[0] for [completion] in self.generate(requests, PROBE_SAMPLING)]

    def _wake(self, wanted: frozenset[str]) -> None:
        if tags := sorted(wanted & self._asleep):
            torch.cuda.empty_cache()  # torch's allocator still holds what the learner freed
            with _as_engine_error("wake (if it lacks memory, lower engine.memory_share)"):
                self._llm.wake_up(tags)
            self._asleep -= wanted

    def _swap_adapter(self, folder: str, fused_experts: bool) -> None:
        """Replace the adapter. It gets a new id, because vLLM does not reload an id that it knows."""
        from vllm.lora.request import LoRARequest

        engine, number = self._llm.llm_engine, 1
        if self._adapter is not None:
            engine.remove_lora(self._adapter.lora_int_id)
            number += self._adapter.lora_int_id
        self._adapter = LoRARequest(f"{api.ADAPTER}-{number}", number, folder, **api.adapter_layout(fused_experts))
        engine.add_lora(self._adapter)


class _Session:
    """A `Session` that relies on vLLM's prefix cache to reuse group prompts and earlier turns."""

    def __init__(self, engine: Any, adapter: Any, version: int, sampling: Sampling) -> None:
        self._engine, self._adapter, self._version, self._sampling = engine, adapter, version, sampling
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
            kind = RequestOutputKind.CUMULATIVE if sampling.stops_by_text else RequestOutputKind.FINAL_ONLY
            settings = SamplingParams(**fields, detokenize=False, output_kind=kind)
            prompt = {"type": "token", "prompt_token_ids": list(context)}
            self._engine.add_request(str(episode), prompt, settings, lora_request=self._adapter)
        self._open[episode] = sampling, limit

    def advance(self) -> list[tuple[int, Completion]]:
        with _as_engine_error("sample"):
            results = self._engine.step()
            # vLLM has no tokenizer here, so the session looks for stop strings after each token.
            stopped = [result for result in results if not result.finished and self._stops(result)]
            if stopped:
                self._engine.abort_request([result.request_id for result in stopped])
        return [self._ended(result) for result in (*stopped, *(each for each in results if each.finished))]

    def cancel(self, episode: int) -> None:
        if self._open.pop(episode, None) is not None:
            with _as_engine_error("cancel a request"):
                self._engine.abort_request([str(episode)])

    release = cancel  # vLLM evicts its own cache

    def _stops(self, result: Any) -> bool:
        token_ids = result.outputs[0].token_ids
        return bool(token_ids) and self._open[int(result.request_id)][0].stops(token_ids)

    def _ended(self, result: Any) -> tuple[int, Completion]:
        episode, [output] = int(result.request_id), result.outputs
        logprobs = [
            candidates[token].logprob
            for token, candidates in zip(output.token_ids, output.logprobs or (), strict=False)
        ]
        completion = as_completion(list(output.token_ids), logprobs, *self._open.pop(episode))
        if completion is None:
            raise EngineError(f"vLLM broke off a response, and gave the reason {output.finish_reason!r}")
        completion.versions = [self._version] * len(completion.token_ids)
        return episode, completion


def _repack_output_layer(model: Any) -> None:
    """Refresh the packed copy of a tied output layer, which older CPU builds of vLLM do not do when weights reload."""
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
