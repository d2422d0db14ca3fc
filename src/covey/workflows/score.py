"""Grading saved responses, with no model."""

from dataclasses import replace

from covey.config import Config
from covey.display.progress import Progress
from covey.model.source import read_model_info
from covey.rewards.grader import Grader
from covey.rewards.results import Failure, Grades
from covey.rollout.figures import reward_means
from covey.tasks.load import load_responses
from covey.types import Episode, Group, Response, with_worst_rewards
from covey.workflows.assessment import report_failures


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
