"""vLLM in this process, an engine to a rank. It sleeps while the learner has the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch

from covey.engine.config import EngineConfig
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.vllm import api as dialect
from covey.engine.vllm.base import IN_FLIGHT, as_completion, generate_in, refuse_past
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
    exact = False

    def __init__(self, config: EngineConfig, model: ModelConfig, source: ModelInfo, ranks: Ranks) -> None:
        self.version, self.max_responses = 0, IN_FLIGHT
        self._context, self._ranks = source.context, ranks
        self._llm = start_llm(config, model, source, ranks)
        self._shelf = WeightStore(config.weights_folder) if model.lora_rank else None
        self._adapter: Any = None
        self._numbers = count(1)
        self._asleep: frozenset[str] = frozenset()
        self.rest()

    def update_weights(self, version: int, policy: Policy) -> None:
        self._ranks.run_on_all(
            lambda: self._wake(_WEIGHTS)
        )  # and not yet the cache, since gathering a weight takes room
        dtype = self._llm.llm_engine.model_config.dtype
        weights = full_weights(policy, dtype) if self._shelf is None else adapter_weights(policy, dtype)
        with _reporting("take the new weights"):
            try:
                if self._shelf is None:
                    self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
                    self._llm.apply_model(_repack_output_layer)
                else:
                    write_adapter(weights, policy, folder := self._shelf.path / f"adapter-{next(self._numbers)}")
                    self._swap_adapter(str(folder))
                    self._shelf.keep_only([str(folder)])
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
        """At level 1, which keeps the weights in host memory: the next to sample may bring no new ones."""
        if not self._asleep:
            with _reporting("go to sleep"):
                self._llm.sleep(level=1)
            self._asleep = _MEMORY

    def close(self) -> None:
        if self._shelf is not None:
            self._shelf.remove()
        if self._llm is not None:
            with suppress(EngineError):
                self._wake(_MEMORY)  # on CUDA, freeing memory that sleeps would unmap it twice
            llm, self._llm = self._llm, None
            stop_llm(llm, self._ranks)

    def _wake(self, wanted: frozenset[str]) -> None:
        if tags := sorted(wanted & self._asleep):
            torch.cuda.empty_cache()  # what the learner has freed is still in torch's hands
            with _reporting("wake (if it lacks memory, lower engine.memory_share)"):
                self._llm.wake_up(tags)
            self._asleep -= wanted

    def _swap_adapter(self, folder: str) -> None:
        """vLLM reads an adapter again only under a new number."""
        from vllm.lora.request import LoRARequest

        engine, number = self._llm.llm_engine, 1
        if self._adapter is not None:
            engine.remove_lora(self._adapter.lora_int_id)
            number += self._adapter.lora_int_id
        self._adapter = LoRARequest(f"{dialect.ADAPTER}-{number}", number, folder)
        engine.add_lora(self._adapter)


class _Session:
    """vLLM's prefix cache is what keeps a group's prompt, and an episode's past turns."""

    def __init__(self, engine: Any, adapter: Any, sampling: Sampling) -> None:
        self._engine, self._adapter, self._sampling = engine, adapter, sampling
        self._limits: dict[int, int] = {}

    @property
    def busy(self) -> bool:
        return bool(self._limits)

    def submit(self, episode: int, context: tuple[int, ...], seed: int, limit: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        room = self._engine.model_config.max_model_len
        refuse_past(room, context, limit, "vLLM", "engine.memory_share or engine.options.max_model_len")
        fields = dialect.sampling_fields(self._sampling, seed, limit)
        with _reporting("take a request"):
            settings = SamplingParams(**fields, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
            prompt = {"type": "token", "prompt_token_ids": list(context)}
            self._engine.add_request(str(episode), prompt, settings, lora_request=self._adapter)
        self._limits[episode] = limit

    def advance(self) -> list[tuple[int, Completion]]:
        with _reporting("sample"):
            results = self._engine.step()
        return [self._ended(result) for result in results if result.finished]

    def release(self, episode: int) -> None:
        """vLLM frees its cache as it needs to."""

    def _ended(self, result: Any) -> tuple[int, Completion]:
        episode, [output] = int(result.request_id), result.outputs
        logprobs = [place[token].logprob for token, place in zip(output.token_ids, output.logprobs or (), strict=False)]
        completion = as_completion(list(output.token_ids), logprobs, self._sampling, self._limits.pop(episode))
        if completion is None:
            raise EngineError(f"vLLM broke off a response, and gave the reason {output.finish_reason!r}")
        return episode, completion


def _repack_output_layer(model: Any) -> None:
    """On a CPU vLLM multiplies by a packed copy, and does not renew that of a layer tied to the embeddings."""
    if (head := getattr(model, "lm_head", None)) is not None and head.weight.is_cpu:
        head.quant_method.process_weights_after_loading(head)


@contextmanager
def _reporting(work: str) -> Iterator[None]:
    """Whatever vLLM raises, the learner's weights are sound and worth saving."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise EngineError(f"vLLM could not {work}: {type(error).__name__}: {error}") from error
