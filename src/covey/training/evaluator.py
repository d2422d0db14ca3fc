"""Evaluating a policy on the test sets, as lines of `evals.jsonl`."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from covey.data.columns import plain_name
from covey.data.images.parts import MARK, words_in
from covey.engine.config import GuideConfig
from covey.rewards.config import RewardConfig
from covey.rewards.results import Failure
from covey.rewards.success import SuccessCriterion
from covey.rollout.collector import sampling_for
from covey.rollout.metrics import distinct_answers, reward_mean, reward_means, turn_metrics
from covey.rollout.worker import RolloutWorker
from covey.run import statistics as estimates
from covey.run.inputs import RunInputs
from covey.run.logs import what_changed, with_grading
from covey.run.statistics import mean
from covey.tasks.problems import digest_of_row
from covey.training.console import Progress
from covey.training.setup import Setup
from covey.types import Episode, Group, Problem, Response
from covey.utils.seeds import derive_seeds

if TYPE_CHECKING:
    from covey.model.policy import Policy


def sample_for_evaluation(setup: Setup, sampler: RolloutWorker, problems: Sequence[Problem]) -> list[Group]:
    """Every evaluation of a run uses the same random streams, so what changes between two is the model."""
    config = setup.config
    seeds = [derive_seeds(config.eval.samples, config.seed, "eval", problem.id) for problem in problems]
    rollout = sampler.sample(problems, seeds, sampling_for(config.rollout, setup.source.stop_ids, config.eval))
    report_failures(setup.progress, rollout.failures)
    return rollout.groups


def evaluate_set(setup: Setup, sampler: RolloutWorker, name: str, step: int) -> dict[str, Any]:
    config, problems = setup.config, list(setup.data.tests[name])
    setup.progress.doing(f"evaluating on {name}")
    started = time.perf_counter()
    judge, source = setup.judge, problems[0].source
    groups = sample_for_evaluation(setup, sampler, problems)
    episodes = [episode for group in groups for episode in group.episodes]
    outcomes = [[outcome for outcome in group.outcomes if outcome is not None] for group in groups]
    scores, rewards = [mean(graded) for graded in outcomes], reward_means(groups)
    return {
        "step": step,
        "set": name,
        **(_accuracy_figures(outcomes) if any(outcomes) and judge.has_accuracy(groups) else _mean_figures(scores)),
        "rule": judge.rule(source).model_dump(),
        "problems": len(groups),
        "samples": config.eval.samples,
        "failed": sum(bool(episode.failed) for episode in episodes),
        "worst_score": judge.worst_outcome(source, groups),
        "ungraded": sum(not e.failed and judge.outcome(source, e.rewards) is None for e in episodes),
        "truncated": mean(episode.truncated for episode in episodes),
        "length": mean(episode.length for episode in episodes),
        "distinct_answers": distinct_answers(groups),
        **turn_metrics(episodes),
        **_guide_figures(config.eval.guide, episodes),
        "rewards": rewards,
        "lowest_rewards": {name: min(0.0, *(e.rewards.get(name) or 0.0 for e in episodes)) for name in rewards},
        **_shares(groups, rewards, setup.data.rewards[source]),
        "time": time.perf_counter() - started,
        "example": _example(groups[0]),
        "fingerprint": fingerprint_of(problems),
        "scores": scores,
        "by_problem": _by_problem(groups, rewards, judge),
    }


def change(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any] | None:
    """The difference between two evaluations of one set, paired by problem. None if they were not judged alike."""
    if what_changed(before, after):
        return None
    worst = estimates.worst_score([before, after])
    pairs = zip(*(estimates.scores_with_failures_at(worst, line) for line in (before, after)), strict=True)
    return estimates.paired_change(pairs, shares=all(line["pass_at"] is not None for line in (before, after)))


def report_failures(progress: Progress, failures: Sequence[Failure]) -> None:
    """One line for each reward and kind of failure."""
    counts = Counter((failure.reward, failure.kind) for failure in failures)
    for failure in failures:
        if count := counts.pop((failure.reward, failure.kind), 0):
            progress.warn(f"{failure}" + (f" (and on {count - 1} more responses)" if count > 1 else ""))


def _guide_figures(guide: GuideConfig | None, episodes: Sequence[Episode]) -> dict[str, Any]:
    if guide is None:
        return {}
    turns, tokens = [turn for e in episodes for turn in e.turns], max(1, sum(e.length for e in episodes))
    return {
        "guide": guide.model_dump(exclude={"base"}),
        "fired": sum(len(turn.fired) for turn in turns) / tokens,
        "changed": sum(len(turn.changed) for turn in turns) / tokens,
    }


def _mean_figures(scores: list[float | None]) -> dict[str, Any]:
    graded = [score for score in scores if score is not None]
    return {"avg": mean(graded), "interval": estimates.mean_interval(graded), "pass_at": None, "pass_at_interval": None}


def _accuracy_figures(outcomes: list[list[float]]) -> dict[str, Any]:
    """Pass@k for powers of two and the number of samples, over the problems with at least k graded."""
    samples = max(map(len, outcomes))
    passes, intervals = {}, {}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples} - {0}):
        chances = [estimates.pass_at(k, len(graded), round(sum(graded))) for graded in outcomes if len(graded) >= k]
        passes[str(k)], intervals[str(k)] = fmean(chances), estimates.proportion_interval(chances, samples)
    return {"avg": passes.get("1"), "interval": intervals.get("1"), "pass_at": passes, "pass_at_interval": intervals}


def _shares(
    groups: Sequence[Group], means: Mapping[str, float | None], rewards: Sequence[RewardConfig]
) -> dict[str, float | None]:
    """What is reported beside accuracy. These are taken before any `only_if`, where that can be done."""
    shares: dict[str, float | None] = {}
    for reward in rewards:
        value = means.get(reward.label) if reward.only_if is None else None
        if reward.name in ("format", "tool-format"):
            shares["format_adherence"] = value
        elif reward.name == "bug":
            shares["bug_ratio"] = None if value is None else 1 - value
        elif reward.name == "length":
            length = reward.built_in()
            shares["over_length"] = mean(
                not length.score(Response(problem=g.problem, text="", token_ids=range(e.length), truncated=e.truncated))
                for g in groups
                for e in g.episodes
            )
    return shares


def _by_problem(groups: Sequence[Group], means: Mapping[str, float | None], judge: SuccessCriterion) -> dict[str, Any]:
    def failed_share(group: Group) -> float | None:
        scored = (e for e, outcome in zip(group.episodes, group.outcomes, strict=True) if outcome is not None)
        return mean(judge.failed_on(group.problem.source, episode) for episode in scored)

    difficulty = [_difficulty(group.problem) for group in groups]
    return {
        "outcomes": [group.outcomes for group in groups],
        "length": [mean(episode.length for episode in group.episodes) for group in groups],
        "rewards": {name: [None if means[name] is None else reward_mean([g], name) for g in groups] for name in means},
        "failed": list(map(failed_share, groups)),
        "difficulty": None if set(difficulty) == {None} else difficulty,
    }


def _difficulty(problem: Problem) -> str | float | None:
    values = (value for name, value in problem.columns.items() if plain_name(name) in ("difficulty", "level"))
    return next((value for value in values if isinstance(value, str | int | float)), None)


def fingerprint_of(problems: Sequence[Problem]) -> str:
    """Of the ids and answers, or else rows, so that a set is recognised under another system prompt or template."""
    known = [(problem.id, digest_of_row(problem) if problem.answer is None else problem.answer) for problem in problems]
    known += [(problem.id, picture.digest) for problem in problems for picture in problem.images]
    return hashlib.sha256(ascii(known).encode()).hexdigest()[:16]


def _example(group: Group) -> dict[str, Any]:
    prompt, episode = group.problem.prompt, group.episodes[0]
    return {
        "problem_id": group.problem.id,
        "prompt": prompt if isinstance(prompt, str) else words_in(prompt[-1].get("content"), MARK),
        "response": " ⏎ ".join(turn.text for turn in episode.turns),
        "truncated": episode.truncated,
        "outcome": group.outcomes[0],
    }


class Evaluator:
    """Evaluates a run's test sets, and pairs each result with the first if both measured the same thing."""

    def __init__(self, setup: Setup, sampler: RolloutWorker) -> None:
        self._setup, self._sampler = setup, sampler
        self._first: dict[str, dict[str, Any]] = {}

    def resume(self, lines: Sequence[dict[str, Any]]) -> None:
        self._first = {line["set"]: line for line in reversed(lines)}

    def lines(self, step: int, policy: "Policy", inputs: RunInputs) -> Iterator[dict[str, Any]]:
        self._sampler.use(policy, step)
        for name in self._setup.data.tests:
            line = evaluate_set(self._setup, self._sampler, name, step)
            line |= {"left_out": self._setup.data.left_out.get(name, 0), "grading": inputs.grading}
            first = self._first.setdefault(name, line)
            line["change"] = change(first, line) if first is not line and self._alike(first, line, inputs) else None
            yield line
        self._sampler.engine.rest()

    def _alike(self, first: dict[str, Any], later: dict[str, Any], inputs: RunInputs) -> bool:
        if "grading" not in first and self._setup.data.tests[later["set"]].system.name:
            return False  # format 1 left a `system` column out of its prompts
        return what_changed(with_grading(first, inputs), later) is None
