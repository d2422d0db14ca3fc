"""Sampling and grading a group of episodes for each problem."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from covey.chat_format.renderer import ChatRenderer
from covey.engine.protocol import Engine, Sampling
from covey.rewards.grader import Grader
from covey.rewards.results import Failure, Grades
from covey.rewards.success import SuccessCriterion
from covey.rollout.client import EngineBackend, empty_turn
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, EpisodeState, run_episodes
from covey.types import Episode, Group, Problem, Response
from covey.utils.distributed import SINGLE_PROCESS, Ranks

if TYPE_CHECKING:
    from covey.model.policy import Policy

_GroupStarts = Sequence[tuple[Problem, tuple[int, ...]]]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The graded groups of one batch."""

    groups: list[Group] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    """The metrics that the reward functions logged."""
    grading_seconds: float = 0.0

    def __add__(self, other: "Rollout") -> "Rollout":
        return Rollout(
            groups=self.groups + other.groups,
            failures=self.failures + other.failures,
            logged=_weighted_means([(len(each.groups), each.logged) for each in (self, other)]),
            grading_seconds=self.grading_seconds + other.grading_seconds,
        )


class _Shard(NamedTuple):
    """The part of a batch that one rank sampled."""

    episodes: list[tuple[Episode, ...]]
    failures: list[Failure]
    logged: dict[str, float]
    grading_seconds: float


def _weighted_means(logs: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Average each metric over the logs that have it, weighting each log by its number of groups."""
    groups = {name: sum(count for count, other in logs if name in other) for _, log in logs for name in log}
    return {
        name: sum(count / total * log[name] for count, log in logs if name in log) for name, total in groups.items()
    }


@dataclass(frozen=True, kw_only=True)
class RolloutWorker:
    """Samples episodes with an engine, grades them, and collects them into groups."""

    engine: Engine
    renderer: ChatRenderer
    grader: Grader
    criterion: SuccessCriterion
    max_steps: int
    envs: Mapping[str, EnvFactory]
    """For the sources whose problems have several turns."""
    config: RolloutConfig
    context: int | None
    """The token limit for an episode with an environment."""
    ranks: Ranks = SINGLE_PROCESS

    def use(self, policy: "Policy", version: int) -> None:
        """Load the policy's weights, which have taken `version` steps, unless the engine already has them."""
        if self.engine.version != version:
            self.ranks.run_on_all(lambda: self.engine.update_weights(version, policy))

    def sample(
        self, problems: Sequence[Problem], seeds: Sequence[tuple[int, ...]], sampling: Sampling, done: int | None = None
    ) -> Rollout:
        """Sample a group per problem, with an episode per seed. Ranks split the work, and each gets the whole result.

        `done` is the `global_step` that rewards receive. It defaults to the version of the engine's weights.
        """
        starts, ranks = list(zip(problems, seeds, strict=True)), self.ranks
        step = self.engine.version if done is None else done
        shards = ranks.run_on_all(lambda: self._sample_shard(starts[ranks.rank :: ranks.size], sampling, step))
        episodes = [shards[index % ranks.size].episodes[index // ranks.size] for index in range(len(problems))]
        return Rollout(
            groups=self.criterion.judged(list(map(self._group, problems, episodes))),
            failures=[failure for shard in shards for failure in shard.failures],
            logged=_weighted_means([(len(shard.episodes), shard.logged) for shard in shards]),
            grading_seconds=max(shard.grading_seconds for shard in shards),
        )

    def _sample_shard(self, starts: _GroupStarts, sampling: Sampling, step: int) -> _Shard:
        if not starts:
            return _Shard([], [], {}, 0.0)
        states = self._run_episodes([(problem, seed) for problem, seeds in starts for seed in seeds], sampling)

        started = time.perf_counter()
        faults = {row: state.fault for row, state in enumerate(states) if state.fault is not None}
        responses = [as_response(state) for state in states]
        grades = self.grader.grade(responses, step=step, max_steps=self.max_steps, broken=faults)
        seconds = time.perf_counter() - started

        graded = as_episodes(list(map(self._with_at_least_one_turn, states)), grades, self.grader)
        return _Shard([tuple(islice(graded, len(own))) for _, own in starts], grades.failures, grades.metrics, seconds)

    def _run_episodes(self, starts: Sequence[tuple[Problem, int]], sampling: Sampling) -> list[EpisodeState]:
        """Run the episodes without an environment first, so that no environment's timing affects how they round."""

        def run(subset: Sequence[tuple[Problem, int]], context: int | None, concurrency: int) -> list[EpisodeState]:
            if not subset:
                return []
            backend = EngineBackend(self.engine, self.renderer, sampling, context)
            return run_episodes(subset, self.envs, backend, self.config, concurrency, self.config.max_turns)

        without_env = [start for start in starts if start[0].source not in self.envs]
        with_env = [start for start in starts if start[0].source in self.envs]
        # Where environments take time, twice a full batch keeps the model busy meanwhile.
        instant = all(self.envs[problem.source].instant for problem, _ in with_env)
        max_open = self.config.max_environments or self.engine.max_responses * (1 if instant else 2)
        single_turn = iter(run(without_env, self.renderer.context, len(without_env)))
        multi_turn = iter(run(with_env, self.context, max_open))
        return [next(multi_turn if problem.source in self.envs else single_turn) for problem, _ in starts]

    def _with_at_least_one_turn(self, state: EpisodeState) -> EpisodeState:
        """Give an empty turn to an episode whose environment failed before the first reply."""
        if state.turns:
            return state
        return replace(state, turns=[empty_turn(state.problem, self.renderer, self.engine.version)])

    def _group(self, problem: Problem, episodes: tuple[Episode, ...]) -> Group:
        weights = self.grader.weights(problem.source)
        return Group(problem=problem, episodes=episodes, reward_weights=weights, outcomes=())


def as_episodes(states: Sequence[EpisodeState], grades: Grades, grader: Grader) -> Iterator[Episode]:
    """Combine finished episodes with their grades."""
    for state, rewards, failed, notes in zip(states, grades.rewards, grades.failed, grades.notes, strict=True):
        turns = tuple(state.turns)
        if state.ending not in (None, "failed"):
            terms = grader.turn_rewards(state.problem.source, state.steps)
            turns = tuple(replace(turn, rewards=own) for turn, own in zip(turns, terms, strict=True))
        yield Episode(
            turns=turns, rewards=rewards, failed=failed, notes=notes, opening=state.opening, ending=state.ending
        )


def as_response(state: EpisodeState) -> Response:
    """Return a finished episode in the form that rewards grade."""
    return Response(
        problem=state.problem,
        text=state.turns[-1].text if state.turns else "",
        message=state.turns[-1].message if state.turns else {},
        token_ids=tuple(token for turn in state.turns for token in turn.response_ids),
        truncated=any(turn.truncated for turn in state.turns),
        messages=state.messages if state.ending else (),
        steps=state.steps,
    )
