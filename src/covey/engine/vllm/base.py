"""Helpers shared by the colocated and the remote vLLM engine."""

from collections.abc import Sequence
from math import isfinite

from covey.engine.protocol import Completion, Request, Sampling, Session, token_limit
from covey.errors import EngineError, RunError

IN_FLIGHT = 1024  # requests from a rank to one vLLM: as many as it decodes at once on a large GPU

# The probe gives the likeliest next token's log-prob for each prompt. Unlike a sample, that is stable under rounding.
PROBE_PROMPTS = (tuple(range(4, 8)), (31, 9, 17), (12, 30, 5, 22), (8,))
PROBE_SAMPLING = Sampling(max_new_tokens=1, stop_ids=frozenset(), temperature=0.0)
_PROBE_TOLERANCE = 0.05  # nats; the same kernels run on the same weights, so the gap is normally 0


def probe_disagreement(expected: Sequence[float], actual: Sequence[float]) -> str | None:
    """Describe how the probe's log-probs differ from those expected, or return None if they agree."""
    gaps = [abs(one - other) for one, other in zip(expected, actual, strict=True)]
    return None if all(gap <= _PROBE_TOLERANCE for gap in gaps) else f"its log-probs were off by {max(gaps):.2g}"


def generate_in(
    session: Session, requests: Sequence[Request], sampling: Sampling, context: int | None
) -> list[list[Completion]]:
    """Generate all the requests' responses in a session, each as a single-turn episode."""
    prompts = [(request.prompt_ids, seed) for request in requests for seed in request.seeds]
    for episode, (prompt, seed) in enumerate(prompts):
        session.submit(episode, prompt, seed, token_limit(len(prompt), sampling.max_new_tokens, context))
    finished: dict[int, Completion] = {}
    while session.busy:
        finished.update(session.advance())
    in_order = (finished[episode] for episode in range(len(prompts)))
    return [[next(in_order) for _ in request.seeds] for request in requests]


def as_completion(token_ids: list[int], logprobs: list[float], sampling: Sampling, limit: int) -> Completion | None:
    """Convert vLLM's output to a `Completion`. Returns None if it ended before a stop or the limit."""
    stopped = bool(token_ids) and token_ids[-1] in sampling.stop_ids
    if len(logprobs) != len(token_ids) or len(token_ids) > limit:
        return None
    if not all(map(isfinite, logprobs)):
        raise RunError("the model's logits in vLLM are not finite, so nothing can be sampled from it")
    if sampling.stops_by_text:  # vLLM may have written on past a stop that it was not sent
        for end in range(1, len(token_ids) + 1):
            if sampling.stops(token_ids[:end]):
                return Completion(token_ids=token_ids[:end], logprobs=logprobs[:end])
    if not stopped and len(token_ids) < limit:
        return None
    return Completion(token_ids=token_ids, logprobs=logprobs, truncated=not stopped)


def check_context_length(
    context_length: int, prompt: Sequence[int], limit: int, engine_name: str, setting: str
) -> None:
    """Raise if a request may not fit. Truncating instead would make results depend on vLLM's settings."""
    if (needed := len(prompt) + limit) > context_length:
        raise EngineError(
            f"{engine_name} holds {context_length:,} tokens per sequence, but this request may take {needed:,}; "
            f"raise {setting}, or lower rollout.max_new_tokens or rollout.max_episode_tokens"
        )
