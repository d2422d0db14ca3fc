"""The jobs that train nothing: evaluating a model, grading saved responses, and generating from a user's prompts."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from covey.chat.renderer import ChatRenderer
from covey.config.schema import Config
from covey.data.prompts import checked, size_of, with_system_prompt
from covey.data.table import located
from covey.engine.protocol import Request
from covey.errors import InputError, RunError
from covey.model.info import read_model_info
from covey.rewards.grader import Grader
from covey.rewards.results import Failure, Grades
from covey.rollout.client import as_turn
from covey.rollout.collector import sampling_for
from covey.rollout.metrics import reward_means
from covey.rollout.worker import RolloutWorker
from covey.run.reader import Run
from covey.tasks.loading import load_responses
from covey.training.console import Progress
from covey.training.evaluator import evaluate_set, fingerprint_of, report_failures
from covey.training.held_out import held_out
from covey.training.provenance import edited_files
from covey.training.setup import Setup, load_both, load_into, load_policy, prepared_vllm, set_up, started
from covey.training.trained_model import open_sources, run_of, trained_model
from covey.types import Episode, Group, Problem, Response, Turn, with_worst_rewards
from covey.utils.malloc import reusing_memory
from covey.utils.seeds import derive_seeds


def evaluate(config: Config, test: Any = None, run: Run | None = None) -> dict[str, dict[str, Any]]:
    with set_up_test(without_training(config), run, test) as setup:
        if config.eval.guide is None:
            _, sampler = setup.load(trained=False)
        else:
            sampler = setup.guided_sampler(setup.load_pair(), config.eval.guide)
        progress = setup.progress
        lines: dict[str, dict[str, Any]] = {}
        for name, problems in setup.data.tests.items():
            progress.say(f"Evaluating on {name}, {len(problems)} problems: {setup.judge.describe(name)}.")
            with progress.live(len(lines), len(setup.data.tests)), reusing_memory():
                lines[name] = graded_line(setup, sampler, name)
        return lines


@contextmanager
def set_up_test(config: Config, run: Run | None, test: Any = None, validate: bool = False) -> Iterator[Setup]:
    """Set up an evaluation on held-out problems only, and say where it differs from the run's own."""
    with set_up(config, training=False, test=test, validate=validate) as whole:
        setup = held_out(whole)
        if not validate and (run := run or run_of(config.model.name)):
            if files := edited_files(run, config, algorithm=False):
                setup.progress.warn(
                    f"{', '.join(files)} changed since {run.path} was trained, so these figures cannot be compared "
                    f"with the run's own"
                )
            own = {line["set"]: line["fingerprint"] for line in run.evals}
            for name in own.keys() & setup.data.tests.keys():
                if own[name] != fingerprint_of(list(setup.data.tests[name])):
                    setup.progress.say(f"The problems of {name!r} are not those that {run.path} was evaluated on.")
        yield setup


def without_training(config: Config) -> Config:
    """No adapter is added, and one that is loaded is merged."""
    return config.model_copy(update={"model": config.model.model_copy(update={"lora_rank": 0})})


def graded_line(setup: Setup, sampler: RolloutWorker, name: str) -> dict[str, Any]:
    line = evaluate_set(setup, sampler, name, step=0)
    line["left_out"] = setup.data.left_out.get(name, 0)
    if line["avg"] is None or (not line["avg"] and line.get("failed") == line["problems"] * line["samples"]):
        raise RunError(f"no response on {name} could be graded by {line['rule']['reward']!r}")
    return line


def settings_of_trained(run: Run) -> dict[str, Any]:
    """A run's config, with its trained model in place of the one that it started from."""
    config = run.config
    config["model"] |= {"name": trained_model(run.path), "revision": None}
    config["model"].pop("chat_template", None)  # the result has it as it was in training
    del config["algorithm"], config["rollout"]["group_size"]  # they play no part, and may need the author's script
    return config


def score(config: Config, path: str) -> list[dict[str, float | None]]:
    progress = Progress()
    responses, rewards = load_responses(config.task, path, rewards=config.rewards, warn=progress.warn)
    with Grader(rewards, warn=progress.warn) as grader:
        for warning in grader.check_problems(response.problem for response in responses):
            progress.warn(warning)
        if grader.needs_token_ids and any(response.token_ids is None for response in responses):
            progress.say(f"Counting tokens with the tokenizer of {config.model.name}; model.name chooses it.")
            responses = _with_token_ids(responses, config)
        grades = grader.grade(responses)
    report_failures(progress, grades.failures)
    _show_tracebacks(progress, grades.failures)
    means = dict.fromkeys(grader.names) | reward_means(_as_groups(responses, grades, grader))
    shown = ", ".join(f"{name} {'-' if value is None else f'{value:.4g}'}" for name, value in means.items())
    progress.say(f"Graded {len(responses)} responses. Means: {shown}")
    if failed := sum(map(bool, grades.failed)):
        progress.say(f"A reward failed on {failed} of them. The means count each failure as that reward's worst value.")
    return grades.rewards


def _as_groups(responses: list[Response], grades: Grades, grader: Grader) -> list[Group]:
    """A group of one for each response, so that the means are taken as in an evaluation."""
    groups = [
        Group(
            problem=response.problem,
            episodes=(Episode(turns=(), rewards=rewards, failed=failed),),
            reward_weights=grader.weights(response.problem.source),
            outcomes=(None,),
        )
        for response, rewards, failed in zip(responses, grades.rewards, grades.failed, strict=True)
    ]
    return with_worst_rewards(groups)


def _show_tracebacks(progress: Progress, failures: list[Failure]) -> None:
    """For each reward, that of the first failure which has one."""
    first: dict[str, Failure] = {}
    for failure in failures:
        if failure.detail != failure.summary:
            first.setdefault(failure.reward, failure)
    for failure in first.values():
        progress.say(f"reward {failure.reward!r} on {failure.problem_id} {failure.detail}")


def _with_token_ids(responses: list[Response], config: Config) -> list[Response]:
    """Count as training does, where a response that is not cut off ends in a stop token."""
    tokenizer = read_model_info(config.model).tokenizer
    stop = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(response: Response) -> list[int]:
        ids = tokenizer(response.text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids if response.truncated else ids + stop

    return [r if r.token_ids is not None else replace(r, token_ids=encode(r)) for r in responses]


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
