"""Grade responses with every reward of their source."""

import itertools
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from covey.errors import InputError, unknown
from covey.rewards.base import Reward
from covey.rewards.config import RewardConfig, RewardPlan, plan_rewards
from covey.rewards.environment import TurnReward
from covey.rewards.failures import FailureLog, Warn, Watchdog
from covey.rewards.functions import TRL_ARGUMENTS, RewardContext, RewardNeeds, TrainerState, columns_of
from covey.rewards.results import ENVIRONMENT, Fault, Grades, RewardScores
from covey.rewards.runner import RewardCall, RewardRunner
from covey.rewards.workers import OnResult, RewardJob, WorkerPool, pickle_config, resolve_script_function
from covey.types import Problem, Response, Step
from covey.utils.output import user_code
from covey.utils.workers import available_cores

FUNCTION_SECONDS = 30.0
"""The default limit on a call of a user's function. One that takes a batch gets a second more for each response."""

_MAX_DEFAULT_WORKERS = 8
_CHECKED_AT_ONCE = 4096


@dataclass(eq=False)
class _Scorer:
    """A reward, shared by all the sources that list it."""

    index: int
    config: RewardConfig
    built_in: Reward | None
    needs: RewardNeeds = field(default_factory=RewardNeeds)

    @property
    def is_local(self) -> bool:
        inline = self.built_in is not None and self.built_in.runs_inline and self.config.timeout is None
        return inline or self.config.in_process

    @property
    def checks_problems(self) -> bool:
        return self.built_in is not None and type(self.built_in).validate_problem is not Reward.validate_problem

    def call_to_score(self, responses: Sequence[Response], context: RewardContext) -> RewardCall:
        if self.built_in is not None:
            limit = self.built_in.time_limit(responses[0].problem)
        else:
            limit = FUNCTION_SECONDS + (len(responses) if self.needs.whole_batch else 0)
        return RewardCall(self.index, "score", (responses, context), self.config.timeout or limit)

    def call_to_check(self, problem: Problem) -> RewardCall:
        assert self.built_in is not None
        return RewardCall(
            self.index, "validate_problem", (problem,), self.config.timeout or self.built_in.time_limit(problem)
        )


class Grader:
    """Runs the rewards listed for each `Problem.source`, in at most `workers` processes. Any thread may use it.

    `warn` is told of a reward that keeps failing, while grading is still going on.
    """

    def __init__(
        self, rewards: Mapping[str, Sequence[RewardConfig]], *, workers: int | None = None, warn: Warn | None = None
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"workers: should be at least 1, not {workers}")
        self._lineups = plan_rewards(rewards)
        self._scorers: list[_Scorer] = []
        self._scorers_of = {
            source: [self._scorer_for(config) for config in lineup.configs] for source, lineup in self._lineups.items()
        }
        self.names = tuple(dict.fromkeys(name for lineup in self._lineups.values() for name in lineup.by_column))
        shipped = {scorer.index: pickle_config(scorer.config) for scorer in self._scorers if not scorer.is_local}
        self._pool = WorkerPool(shipped, workers or min(available_cores(), _MAX_DEFAULT_WORKERS))
        self._local = RewardRunner()
        self._lock = threading.RLock()
        self._is_started = False
        self._columns: dict[str, None] = {}
        self._failures = FailureLog()
        self.watchdog = Watchdog(warn)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Load every reward, and raise `InputError` if one cannot be loaded or called."""
        with self._lock:
            if self._is_started:
                return
            try:
                self._load()
            except BaseException:
                self.close()
                raise
            self._is_started = True

    def close(self) -> None:
        with self._lock:
            self._pool.close()

    def plan(self, source: str) -> RewardPlan:
        return self._lineups[source]

    def weights(self, source: str) -> dict[str, float]:
        return {name: config.weight for name, config in self._lineups[source].by_column.items()}

    @property
    def needs_token_ids(self) -> bool:
        self.start()
        return any(scorer.needs.token_ids for scorer in self._scorers)

    def check_problems(self, problems: Iterable[Problem]) -> list[str]:
        """Warnings about problems that cannot be graded. Raises `InputError` if that is all of a source's."""
        self.start()
        counts: Counter[str] = Counter()
        columns: dict[str, dict[str, None]] = defaultdict(dict)
        faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        remaining = iter(problems)
        while batch := list(itertools.islice(remaining, _CHECKED_AT_ONCE)):
            for problem in batch:
                counts[problem.source] += 1
                columns[problem.source].update(dict.fromkeys(columns_of(problem)))
            for problem, reward, fault in self._faults_in(batch):
                faults[problem.source, reward].append(f"{problem.id}: {fault}")
        for source, present in columns.items():
            self._check_columns(source, present)
            self._columns.update(present)
        warnings = []
        for (source, reward), found in faults.items():
            message = (
                f"reward {reward!r} cannot grade {len(found)} of the {counts[source]} problems{_in(source)}; "
                f"the first is {found[0]}"
            )
            if len(found) == counts[source]:
                raise InputError(message)
            warnings.append(message)
        return warnings

    def grade(
        self,
        responses: Sequence[Response],
        *,
        step: int = 0,
        max_steps: int = 0,
        broken: Mapping[int, Fault] = {},
        watched: bool = True,
    ) -> Grades:
        """`broken` has the rows whose environment failed. They get no rewards.

        A batch that is not `watched` has no say in whether a reward is broken. Raises `RunError`, before the first
        update only, as soon as it is clear that a reward never works.
        """
        self.start()
        context = RewardContext(TrainerState(step, max_steps), tuple(self._columns))
        jobs: list[list[RewardCall]] = [[] for _ in responses]
        whole_batch: list[RewardCall] = []
        covered: dict[RewardCall, list[int]] = {}
        for scorer in self._scorers:
            sources = {source for source, scorers in self._scorers_of.items() if scorer in scorers}
            rows = [row for row, r in enumerate(responses) if r.problem.source in sources and row not in broken]
            for part in [rows] if rows and scorer.needs.whole_batch else [[row] for row in rows]:
                call = scorer.call_to_score([responses[row] for row in part], context)
                covered[call] = part
                (whole_batch if scorer.needs.whole_batch else jobs[part[0]]).append(call)

        def watch(call: RewardCall, result: Any) -> None:
            if watched and call.method == "score" and not _raised_on_several(call, result):
                self._watch(call, result)

        scorers = (self._scorers[index] for index in dict.fromkeys(call.reward_index for call in covered))
        functions = [scorer.config.columns[0] for scorer in scorers if watched and scorer.built_in is None]
        with self._lock, self.watchdog.awaiting(functions):
            if watched:
                self.watchdog.at_step(step)
            results = self._run(
                [[call] for call in whole_batch] + [jobs[row] for row in _across_problems(responses)], watch
            )
            for call in whole_batch:
                if _raised_on_several(call, results[call]):
                    results[call] = self._without_offenders(call, results[call], watch)
            return self._gather(responses, covered, results, broken, self._failures if watched else FailureLog())

    def turn_rewards(self, source: str, steps: Sequence[Step]) -> list[dict[str, float]]:
        """Each turn's terms of the rewards that are sums over turns. A condition is on the sum, so it has no terms."""
        listed = zip(self._lineups[source].configs, self._scorers_of[source], strict=True)
        sums = {c.label: s.built_in for c, s in listed if isinstance(s.built_in, TurnReward) and c.only_if is None}
        return [{label: reward.of_turn(step) for label, reward in sums.items()} for step in steps]

    def raise_if_broken(self, last: bool = False) -> None:
        """Raise `RunError` if a reward or environment has stopped working or, after the `last` batch, never worked."""
        with self._lock:
            self._failures.raise_if_broken(last)

    def _watch(self, call: RewardCall, result: RewardScores | Fault) -> None:
        responses, _ = call.arguments
        for response, values in zip(responses, self._as_scores(call, result).values, strict=True):
            for reward, value in values.items():
                self.watchdog.record(reward, response.problem.id, value if isinstance(value, Fault) else None)

    def _as_scores(self, call: RewardCall, result: RewardScores | Fault) -> RewardScores:
        if isinstance(result, Fault):
            return RewardScores.failed(result, self._scorers[call.reward_index].config.columns, len(call.arguments[0]))
        return result

    def _without_offenders(self, call: RewardCall, fault: Fault, watch: OnResult) -> RewardScores | Fault:
        """Grade a batch on which a function raised, so that one bad answer does not cost the others their reward.

        Each response is tried alone, to find those on which the function raises. The others are then graded in one
        call, since a function may compare responses with each other.
        """
        responses, context = call.arguments

        def graded(rows: Sequence[int]) -> RewardScores | Fault:
            part = replace(call, arguments=([responses[row] for row in rows], context))
            result: RewardScores | Fault = self._run([[part]], watch)[part]
            return result

        offenders: dict[int, Fault] = {}
        deadline = time.monotonic() + call.timeout
        for tried, row in enumerate(_across_problems(responses), 1):
            if isinstance(result := graded([row]), Fault):
                offenders[row] = result
            if len(offenders) == tried and time.monotonic() > deadline:  # such as a judge that is slow to refuse
                return fault
        others = [row for row in range(len(responses)) if row not in offenders]
        rest = graded(others) if others else fault
        if isinstance(rest, Fault):
            return rest
        columns = self._scorers[call.reward_index].config.columns
        for row in sorted(offenders):
            rest.values.insert(row, dict.fromkeys(columns, offenders[row]))
            rest.notes.insert(row, {})
        return rest

    def _scorer_for(self, config: RewardConfig) -> _Scorer:
        config = resolve_script_function(config).model_copy(update={"weight": 1.0, "only_if": None})
        for scorer in self._scorers:
            if scorer.config == config:
                return scorer
        built_in = config.built_in() if config.is_built_in else None
        if built_in is not None:
            built_in.check()
        self._scorers.append(_Scorer(len(self._scorers), config, built_in))
        return self._scorers[-1]

    def _load(self) -> None:
        with user_code():
            for scorer in self._scorers:
                if scorer.is_local and (fault := self._local.load(scorer.index, scorer.config)):
                    raise InputError(f"reward {scorer.config.label!r}: {fault.summary}")
        # Users' functions come first, since one that takes a batch keeps the worker that loaded it.
        for scorer in sorted(self._scorers, key=lambda scorer: scorer.built_in is not None):
            call = RewardCall(scorer.index, "describe", ())
            needs = self._run([[call]])[call]
            if isinstance(needs, Fault):
                raise InputError(f"reward {scorer.config.label!r}: {needs.summary}")
            scorer.needs = needs
            if needs.whole_batch and not scorer.is_local:
                self._pool.dedicate(scorer.index)

    def _run(self, jobs: Sequence[RewardJob], on_result: OnResult | None = None) -> dict[RewardCall, Any]:
        """Make the calls that need a worker, then the local ones, and return each call's result or `Fault`."""
        remote = [[call for call in job if not self._scorers[call.reward_index].is_local] for job in jobs]
        with self._lock:
            results = self._pool.run(remote, on_result)
            with user_code():
                for call in itertools.chain(*jobs):
                    if self._scorers[call.reward_index].is_local:
                        results[call] = self._local.run(call)
                        if on_result is not None:
                            on_result(call, results[call])
        return results

    def _faults_in(self, problems: Sequence[Problem]) -> Iterable[tuple[Problem, str, str]]:
        jobs = [
            [scorer.call_to_check(problem) for scorer in self._scorers_of[problem.source] if scorer.checks_problems]
            for problem in problems
        ]
        results = self._run(jobs)
        for problem, job in zip(problems, jobs, strict=True):
            for call in job:
                if (fault := results[call]) is not None:
                    text = fault.summary if isinstance(fault, Fault) else fault
                    yield problem, self._scorers[call.reward_index].config.label, text

    def _check_columns(self, source: str, present: Mapping[str, None]) -> None:
        offered = [*(name for name in present if name not in ("prompt", "completion")), *TRL_ARGUMENTS]
        for scorer in self._scorers_of[source]:
            for name in scorer.needs.columns:
                if name not in offered:
                    raise InputError(
                        f"reward {scorer.config.label!r} requires an argument that no row{_in(source)} gives: "
                        + unknown("column", name, offered)
                    )

    def _gather(
        self,
        responses: Sequence[Response],
        covered: Mapping[RewardCall, list[int]],
        results: Mapping[RewardCall, Any],
        broken: Mapping[int, Fault],
        log: FailureLog,
    ) -> Grades:
        values: list[dict[str, Any]] = [{} for _ in responses]
        notes: list[dict[str, Any]] = [{} for _ in responses]
        logged: dict[str, list[float]] = defaultdict(list)
        for call, rows in covered.items():
            scores = self._as_scores(call, results[call])
            for row, row_values, row_notes in zip(rows, scores.values, scores.notes, strict=True):
                values[row].update(row_values)
                notes[row].update(row_notes)
            for name, value in scores.metrics:
                logged[name].append(value)
        failures = log.record(responses, [row | {ENVIRONMENT: broken.get(i)} for i, row in enumerate(values)])
        for row, fault in broken.items():
            values[row] = dict.fromkeys(self._lineups[responses[row].problem.source].by_column, fault)
        lined_up = [(self._lineups[r.problem.source], v) for r, v in zip(responses, values, strict=True)]
        return Grades(
            rewards=[lineup.conditioned(row) for lineup, row in lined_up],
            failed=[lineup.failed(row) for lineup, row in lined_up],
            notes=notes,
            metrics={name: statistics.mean(numbers) for name, numbers in logged.items()},
            failures=failures,
        )


def _raised_on_several(call: RewardCall, result: Any) -> bool:
    return isinstance(result, Fault) and result.kind == "error" and len(call.arguments[0]) > 1


def _across_problems(responses: Sequence[Response]) -> list[int]:
    """Order the rows so that each problem's first response comes first. One hard problem then cannot stop a command."""
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    places = [next(counters[response.problem.id]) for response in responses]
    return sorted(range(len(responses)), key=places.__getitem__)


def _in(source: str) -> str:
    return f" in {source!r}" if source else ""
