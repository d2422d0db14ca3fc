"""The fast engine: continuous batching on the policy's own weights, with each prompt computed and held once."""

from collections import deque
from collections.abc import Sequence

import torch

from covey.engine.cache import DecodeCache
from covey.engine.in_process import InProcess
from covey.engine.prefill import PREFILL_TOKENS, Prefiller
from covey.engine.protocol import Completion, Request, Sampling, Session
from covey.engine.sampling import NO_ROOM_TO_SAMPLE, Draft, Passes, drafts_for, in_step
from covey.engine.session import LocalSession
from covey.model.fused import Decoder, decoders_for
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import FastPolicy
from covey.model.prefix_tree import TokenIds

WORTH_PACKING = 6  # decoding steps, which save about what packing the weights costs


class LocalEngine(InProcess[FastPolicy]):
    """Each policy has a cache of its own, and all go on from the token that is chosen."""

    @torch.inference_mode()
    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        drafts = drafts_for(requests, sampling, self._context)
        most = self.max_responses
        jobs = [
            (request.prompt_ids, group[first : first + most])
            for request, group in zip(requests, drafts, strict=True)
            for first in range(0, len(group), most)
        ]
        if jobs:
            policies = self._policies
            decoders = decoders_for(policies) if sampling.max_new_tokens >= WORTH_PACKING else policies
            batches = (_Batch(*model, jobs, most, sampling) for model in zip(policies, decoders, strict=True))
            in_step((batch.passes() for batch in batches), self._choose, sampling)
        return [[draft.completion for draft in group] for group in drafts]

    @torch.inference_mode()
    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def session(self, sampling: Sampling) -> Session:
        return LocalSession(self._policies, self._choose, self.max_responses, sampling)


def prompt_slots(prompts: int, rows: int, group_size: int) -> int:
    """Twice what a full batch needs, because a prompt stays until its last response ends."""
    return min(prompts, rows, -(-2 * rows // group_size))


class _Batch:
    """One model's side of the responses being decoded. `_drafts[i]` is row i of the cache."""

    def __init__(
        self,
        policy: FastPolicy,
        decoder: Decoder,
        jobs: list[tuple[TokenIds, list[Draft]]],
        most: int,
        sampling: Sampling,
    ) -> None:
        self._policy, self._decoder, self._sampling = policy, decoder, sampling
        self._waiting = deque(jobs)
        self._prefill = Prefiller(policy, [prompt for prompt, _ in jobs])
        self._drafts: list[Draft] = []
        self._cache: DecodeCache | None = None
        self._rows = min(most, sum(len(drafts) for _, drafts in jobs))
        self._slots = prompt_slots(len(jobs), self._rows, max(len(drafts) for _, drafts in jobs))

    def passes(self) -> Passes:
        while self._waiting or self._drafts:
            while joining := self._next_to_join():
                yield from self._admit(joining)
            if self._drafts:
                yield from self._decode()

    def _next_to_join(self) -> list[tuple[TokenIds, list[Draft]]]:
        rows = self._rows - len(self._drafts)
        slots = self._slots - (0 if self._cache is None else len(self._cache.prompts))
        joining: list[tuple[TokenIds, list[Draft]]] = []
        if self._drafts and 4 * rows < self._rows:
            return joining  # a prefill pass reads every weight, so wait until it can bring in several prompts
        tokens = 0
        while self._waiting and len(joining) < slots and len(self._waiting[0][1]) <= rows and tokens < PREFILL_TOKENS:
            prompt, drafts = self._waiting.popleft()
            joining.append((prompt, drafts))
            rows, tokens = rows - len(drafts), tokens + len(prompt)
        return joining

    def _admit(self, joining: list[tuple[TokenIds, list[Draft]]]) -> Passes:
        hidden, states, paths = self._prefill([prompt for prompt, _ in joining])
        owners = self._policy.tensor([i for i, (_, drafts) in enumerate(joining) for _ in drafts])
        yield [draft for _, drafts in joining for draft in drafts], self._policy.head.logits(hidden)[owners]
        if self._cache is None:
            longest = max(len(prompt) for prompt, _ in joining)
            self._cache = DecodeCache(states, self._slots, self._rows, longest, self._sampling.max_new_tokens)
        for path, (prompt, drafts) in zip(paths, joining, strict=True):
            if going_on := [draft for draft in drafts if not draft.finished]:
                self._cache.add(states.index_select(3, path), len(going_on), self._policy.lag(prompt))
                self._drafts += going_on

    def _decode(self) -> Passes:
        policy, cache, drafts = self._policy, self._cache, self._drafts
        assert cache is not None
        layout = cache.advance()
        tokens = policy.tensor([draft.completion.token_ids[-1] for draft in drafts])
        yield drafts, self._decoder.next_logits(tokens, layout.positions, layout)
        for row in reversed(range(len(drafts))):
            if drafts[row].finished:
                cache.remove(row)
                drafts[row] = drafts[-1]
                drafts.pop()
