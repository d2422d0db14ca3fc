"""Responses to a user's own prompts, with no task and no grading."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from covey.config import Config
from covey.display.progress import Progress
from covey.engine.protocol import Request
from covey.errors import InputError
from covey.model.chat import ChatRenderer
from covey.rollout.collector import sampling_for
from covey.rollout.seeds import derive_seeds
from covey.rollout.speaker import as_turn
from covey.tasks.prompts import checked, size_of, with_system_prompt
from covey.tasks.tables import located
from covey.types import Problem, Turn
from covey.workflows.evaluate import without_training
from covey.workflows.pairing import open_sources
from covey.workflows.setup import load_both, load_into, load_policy, prepared_vllm, started


def generate(config: Config, prompts: Sequence[Any]) -> list[list[Turn]]:
    """`eval.samples` for each prompt, sampled as `[eval]` says."""
    config, progress = without_training(config), Progress()
    problems = [
        _problem(f"prompts[{place}]", prompt, config.task.system_prompt) for place, prompt in enumerate(prompts)
    ]
    source, base = open_sources(config)
    renderer = ChatRenderer(config.model, source)
    requests = [
        Request(prompt_ids=renderer.encode(problem), seeds=derive_seeds(config.eval.samples, config.seed, problem.id))
        for problem in problems
    ]
    for problem, request in zip(problems, requests, strict=True):
        if source.context is not None and (length := len(request.prompt_ids)) >= source.context:
            raise InputError(f"{problem.id}: has {length} tokens, too many for a context of {source.context}")

    from covey.engine.build import build_engine, build_guided_engine

    if vllm := prepared_vllm(config, source, progress):
        engine = started(vllm, config, progress)
    elif base is None or config.eval.guide is None:
        engine = build_engine(load_policy(config, source, progress, trained=False), config.engine, source.context)
    else:
        pair = load_both(config, base, source, progress)
        engine = build_guided_engine(pair, config.eval.guide, config.engine, source.context)
    with closing(engine):
        if vllm:
            load_into(engine, config, source, progress, trained=False)
        groups = engine.generate(requests, sampling_for(config.rollout, source.stop_ids, config.eval))
    return [
        [as_turn(request.prompt_ids, completion, renderer, engine.version) for completion in group]
        for request, group in zip(requests, groups, strict=True)
    ]


def _problem(id: str, given: Any, system_prompt: str | None) -> Problem:
    with located(id):
        prompt = checked(given)
        size_of(Problem(id=id, prompt=prompt))  # refuses half a character
    return Problem(id=id, prompt=with_system_prompt(prompt, system_prompt) if system_prompt else prompt)
