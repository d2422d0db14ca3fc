"""One policy, sampled in fixed shapes."""

from collections.abc import Sequence
from itertools import count

from covey.engine.in_process import InProcess
from covey.engine.protocol import Completion, Request, Sampling, token_limit
from covey.engine.sampling import NO_ROOM_TO_SAMPLE, Alone
from covey.engine.static.session import StaticSession
from covey.model.memory import explaining_out_of_memory
from covey.model.policy import FastPolicy


def suits_static(policy: FastPolicy) -> bool:
    """In bfloat16 on a CPU too: the other engine merges two softmaxes, which takes float32."""
    return policy.device.type == "cuda" or policy.placement.rounds


class StaticEngine(InProcess[FastPolicy]):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        session, numbers = self.session(sampling, resuming=False), count()
        groups = [[next(numbers) for _ in request.seeds] for request in requests]
        for request, group in zip(requests, groups, strict=True):
            limit = token_limit(len(request.prompt_ids), sampling.max_new_tokens, self._context)
            for number, seed in zip(group, request.seeds, strict=True):
                session.submit(number, request.prompt_ids, seed, limit)
        ended: dict[int, Completion] = {}
        while session.busy:
            ended.update(session.advance())
        return [[ended[number] for number in group] for group in groups]

    @explaining_out_of_memory(NO_ROOM_TO_SAMPLE)
    def session(self, sampling: Sampling, resuming: bool = True) -> StaticSession:
        assert isinstance(self._choose, Alone)
        return StaticSession(self._policies[0], self._choose, self.max_responses, sampling, self._context, resuming)
