"""The plain engine: transformers' `generate` on a padded batch, which knows every architecture's cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from covey.engine.in_process import InProcess
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.sampling import NO_ROOM_TO_SAMPLE, Draft, drafts_for
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import Policy
from covey.model.prefix_tree import TokenIds

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by architecture and version of transformers


class PlainEngine(InProcess[Policy]):
    """The first policy generates, and any other follows it."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        drafts = drafts_for(requests, sampling, self._context)
        rows = [(request.prompt_ids, draft) for request, group in zip(requests, drafts, strict=True) for draft in group]
        self._finish(rows, sampling)
        return [[draft.completion for draft in group] for group in drafts]

    def session(self, sampling: Sampling) -> Session:
        return _PlainSession(lambda rows: self._finish(rows, sampling))

    @torch.no_grad()
    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def _finish(self, rows: list[tuple[TokenIds, Draft]], sampling: Sampling) -> None:
        most = self.max_responses
        # A batch runs as long as its longest limit, which would carry a prompt with less room past the context.
        for _, same_limit in groupby(sorted(rows, key=lambda row: len(row[0])), lambda row: row[1].limit):
            alike = list(same_limit)
            for first in range(0, len(alike), most):
                self._decode(alike[first : first + most], sampling)

    def _decode(self, rows: list[tuple[TokenIds, Draft]], sampling: Sampling) -> None:
        policy, drafts = self._policies[0], [draft for _, draft in rows]
        contexts = [context for context, _ in rows]
        prompts = list(map(policy.tensor, contexts))
        present = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        followers = [
            _Follower(other.causal_lm, present, _with_pictures(other, contexts)) for other in self._policies[1:]
        ]

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            """Draw the tokens ourselves, and leave greedy decoding no other choice."""
            live = [row for row, draft in enumerate(drafts) if not draft.finished]
            if live:
                every = [logits, *(follower.next_logits(so_far) for follower in followers)]
                self._choose([drafts[row] for row in live], [each[live] for each in every], sampling)
            chosen = policy.tensor([draft.completion.token_ids[-1] for draft in drafts])
            return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([draft.finished for draft in drafts], device=policy.device)

        with _own_generation_settings(policy.causal_lm, drafts[0].limit), policy.placement.autocast():
            policy.causal_lm.generate(
                input_ids=pad_sequence(prompts, batch_first=True, padding_side="left"),
                attention_mask=present,
                **_with_pictures(policy, contexts),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )


def _with_pictures(policy: Policy, prompts: Sequence[TokenIds]) -> dict[str, Tensor]:
    return {} if policy.tower is None else policy.tower.padded(prompts, "left")


class _Follower:
    """A second model on the rows that `generate` is writing. One that returns no cache reads them whole each time."""

    def __init__(self, model: Any, present: Tensor, pictured: dict[str, Tensor]) -> None:
        self._model, self._present, self._pictured = model, present, pictured
        self._takes = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), "")
        self._cache: Any = None

    def next_logits(self, so_far: Tensor) -> Tensor:
        present = torch.nn.functional.pad(self._present, (0, so_far.shape[1] - self._present.shape[1]), value=1)
        new = slice(None if self._cache is None else -1, None)
        optional = {
            "position_ids": (present.cumsum(1) - 1).clamp(min=0)[:, new],
            self._cache_name: self._cache,
            "logits_to_keep": 1,
        }
        taken = {name: value for name, value in optional.items() if name in self._takes}
        inputs = {"input_ids": so_far[:, new]}
        if self._pictured and self._cache is None:
            inputs = self._pictured
        elif self._pictured:
            drawn = so_far.shape[1] - self._present.shape[1]
            inputs["position_ids"] = self._pictured["position_ids"][..., -1:] + drawn
        output = self._model(**taken | inputs, attention_mask=present, use_cache=True)
        self._cache = getattr(output, self._cache_name, None)
        return output.logits[:, -1]


class _PlainSession:
    """Computes each turn's whole context, for all the turns that are waiting."""

    def __init__(self, finish: Callable[[list[tuple[TokenIds, Draft]]], None]) -> None:
        self._finish = finish
        self._waiting: dict[int, tuple[TokenIds, Draft]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, episode: int, context: TokenIds, seed: int, limit: int) -> None:
        self._waiting[episode] = context, Draft(seed, limit)

    def advance(self) -> list[tuple[int, Completion]]:
        waiting, self._waiting = self._waiting, {}
        self._finish(list(waiting.values()))
        return [(episode, draft.completion) for episode, (_, draft) in waiting.items()]

    def release(self, episode: int) -> None:
        """It keeps nothing between turns."""


@contextmanager
def _own_generation_settings(model: Any, limit: int) -> Iterator[None]:
    """`generate` fills what a config leaves unset from the model's own, so the model's is put aside."""
    shipped = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=limit, do_sample=False, pad_token_id=0, use_cache=True)
    try:
        yield
    finally:
        model.generation_config = shipped
