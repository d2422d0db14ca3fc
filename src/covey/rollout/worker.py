"""Sampling and grading a group for each problem."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from covey.chat.renderer import ChatRenderer
from covey.engine.protocol import Completion, Engine, Sampling
from covey.rewards.grader import Grader
from covey.rewards.results import Failure, Grades
from covey.rewards.success import SuccessCriterion
from covey.rollout.client import EngineBackend, as_turn
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, EpisodeState, run_episodes
from covey.types import Episode, Group, Problem, Response
from covey.utils.distributed import SINGLE_PROCESS, Ranks

if TYPE_CHECKING:
    from covey.model.policy import Policy

Starts = Sequence[tuple[Problem, tuple[int, ...]]]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    groups: list[Group] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    """What the reward functions logged."""
    grading_seconds: float = 0.0

    def __add__(self, other: "Rollout") -> "Rollout":
        return Rollout(
            groups=self.groups + other.groups,
            failures=self.failures + other.failures,
            logged=_pooled([(len(each.groups), each.logged) for each in (self, other)]),
            grading_seconds=self.grading_seconds + other.grading_seconds,
        )


class _Share(NamedTuple):
    """What one rank sampled."""

    episodes: list[tuple[Episode, ...]]
    failures: list[Failure]
    logged: dict[str, float]
    grading_seconds: float


def _pooled(logs: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Each figure's mean over the logs that have it, by the groups behind each."""
    groups = {name: sum(count for count, other in logs if name in other) for _, log in logs for name in log}
    return {
        name: sum(count / total * log[name] for count, log in logs if name in log) for name, total in groups.items()
    }


@dataclass(frozen=True, kw_only=True)
class RolloutWorker:
    engine: Engine
    renderer: ChatRenderer
    grader: Grader
    judge: SuccessCriterion
    max_steps: int
    worlds: Mapping[str, EnvFactory]
    """For the sources whose problems have several turns."""
    config: RolloutConfig
    context: int | None
    """The most tokens in an episode."""
    ranks: Ranks = SINGLE_PROCESS

    def use(self, policy: "Policy", version: int) -> None:
        """Sample from the learner's weights, which are those after this many steps."""
        if self.engine.version != version:
            self.ranks.run_on_all(lambda: self.engine.update_weights(version, policy))

    def sample(
        self, problems: Sequence[Problem], seeds: Sequence[tuple[int, ...]], sampling: Sampling, done: int | None = None
    ) -> Rollout:
        """A group for each problem, with an episode for each of its seeds. Ranks share the work, and each gets all.

        `done` is the `global_step` that rewards are given. By default it is the step that the weights are from.
        """
        starts, ranks = list(zip(problems, seeds, strict=True)), self.ranks
        step = self.engine.version if done is None else done
        shares = ranks.run_on_all(lambda: self._share(starts[ranks.rank :: ranks.size], sampling, step))
        episodes = [shares[place % ranks.size].episodes[place // ranks.size] for place in range(len(problems))]
        return Rollout(
            groups=self.judge.judged(list(map(self._group, problems, episodes))),
            failures=[failure for share in shares for failure in share.failures],
            logged=_pooled([(len(share.episodes), share.logged) for share in shares]),
            grading_seconds=max(share.grading_seconds for share in shares),
        )

    def _share(self, starts: Starts, sampling: Sampling, step: int) -> _Share:
        if not starts:
            return _Share([], [], {}, 0.0)
        plays = self._run_episodes([(problem, seed) for problem, seeds in starts for seed in seeds], sampling)

        started = time.perf_counter()
        faults = {row: play.fault for row, play in enumerate(plays) if play.fault is not None}
        responses = [as_response(play) for play in plays]
        grades = self.grader.grade(responses, step=step, max_steps=self.max_steps, broken=faults)
        seconds = time.perf_counter() - started

        graded = as_episodes(list(map(self._with_a_turn, plays)), grades, self.grader)
        return _Share([tuple(islice(graded, len(own))) for _, own in starts], grades.failures, grades.metrics, seconds)

    def _run_episodes(self, starts: Sequence[tuple[Problem, int]], sampling: Sampling) -> list[EpisodeState]:
        """Run the episodes without an environment first, so that no environment's timing affects how they round."""

        def run(subset: Sequence[tuple[Problem, int]], context: int | None, concurrency: int) -> list[EpisodeState]:
            if not subset:
                return []
            backend = EngineBackend(self.engine, self.renderer, sampling, context)
            return run_episodes(subset, self.worlds, backend, self.config, concurrency, self.config.max_turns)

        without_env = [start for start in starts if start[0].source not in self.worlds]
        with_env = [start for start in starts if start[0].source in self.worlds]
        # Where environments take time, twice a full batch keeps the model busy meanwhile.
        instant = all(self.worlds[problem.source].instant for problem, _ in with_env)
        max_open = self.config.max_environments or self.engine.max_responses * (1 if instant else 2)
        single_turn = iter(run(without_env, self.renderer.context, len(without_env)))
        multi_turn = iter(run(with_env, self.context, max_open))
        return [next(multi_turn if problem.source in self.worlds else single_turn) for problem, _ in starts]

    def _with_a_turn(self, play: EpisodeState) -> EpisodeState:
        """It has none if its environment failed at the start."""
        if play.turns:
            return play
        return replace(
            play, turns=[as_turn(self.renderer.encode(play.problem), Completion(), self.renderer, self.engine.version)]
        )

    def _group(self, problem: Problem, episodes: tuple[Episode, ...]) -> Group:
        weights = self.grader.weights(problem.source)
        return Group(problem=problem, episodes=episodes, reward_weights=weights, outcomes=())


def as_episodes(plays: Sequence[EpisodeState], grades: Grades, grader: Grader) -> Iterator[Episode]:
    for play, rewards, failed, notes in zip(plays, grades.rewards, grades.failed, grades.notes, strict=True):
        turns = tuple(play.turns)
        if play.ending not in (None, "failed"):
            terms = grader.turn_rewards(play.problem.source, play.steps)
            turns = tuple(replace(turn, rewards=own) for turn, own in zip(turns, terms, strict=True))
        yield Episode(
            turns=turns, rewards=rewards, failed=failed, notes=notes, opening=play.opening, ending=play.ending
        )


def as_response(play: EpisodeState) -> Response:
    return Response(
        problem=play.problem,
        text=play.turns[-1].text if play.turns else "",
        token_ids=tuple(token for turn in play.turns for token in turn.response_ids),
        truncated=any(turn.truncated for turn in play.turns),
        messages=play.messages if play.ending else (),
        steps=play.steps,
    )
