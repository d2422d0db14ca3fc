"""Playing many episodes at once. Each goes on as soon as the model or its environment has answered."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, Protocol

from covey.rewards.failures import Watchdog
from covey.rewards.results import ENVIRONMENT, Fault
from covey.rollout.config import RolloutConfig
from covey.rollout.hosts import EnvExecutor
from covey.rollout.play import EpisodeCoroutine, EpisodeState, Make, TurnRequest, run_episode
from covey.rollout.seeds import derive_seeds
from covey.types import Problem, Turn


@dataclass(frozen=True, kw_only=True)
class EnvFactory:
    """The environments of one source of problems."""

    make: Make
    instant: bool = False
    max_turns: int = 0
    """As the first of them had it, or as set. For estimates only."""
    watchdog: Watchdog | None = None
    """Told how the environments do, while episodes are still being played."""


class PolicyClient(Protocol):
    """What answers for the assistant: a model, or a scripted expert."""

    @property
    def busy(self) -> bool: ...

    def ask(self, episode: int, seed: int, play: EpisodeState, speak: TurnRequest) -> None: ...

    def advance(self) -> Sequence[tuple[int, Turn | Fault | None]]:
        """Work a little, and give the answers that are ready."""

    def release(self, episode: int) -> None: ...


def run_episodes(
    starts: Sequence[tuple[Problem, int]],
    worlds: Mapping[str, EnvFactory],
    speaker: PolicyClient,
    config: RolloutConfig,
    at_once: int,
    max_turns: int | None,
) -> list[EpisodeState]:
    """An episode for each problem and seed."""
    table = _Table(starts, worlds, speaker, EnvExecutor(config.environment_timeout), max_turns)
    with redirect_stdout(sys.stderr):
        try:
            table.run(at_once, config.lockstep)
        finally:
            table.clear()
    return table.plays


class _Table:
    def __init__(
        self,
        starts: Sequence[tuple[Problem, int]],
        worlds: Mapping[str, EnvFactory],
        speaker: PolicyClient,
        hosts: EnvExecutor,
        max_turns: int | None,
    ) -> None:
        self.plays = [EpisodeState(problem=problem) for problem, _ in starts]
        self._seeds = [seed for _, seed in starts]
        self._worlds = [worlds[problem.source] for problem, _ in starts]
        self._speaker, self._hosts, self._max_turns = speaker, hosts, max_turns
        self._scripts: dict[int, EpisodeCoroutine] = {}

    def run(self, at_once: int, lockstep: bool) -> None:
        hosts, speaker, unopened = self._hosts, self._speaker, deque(range(len(self.plays)))
        while unopened or self._scripts:
            while unopened and len(self._scripts) < at_once:
                self._open(unopened.popleft())
            answers = hosts.answers(at_least=hosts.pending if lockstep else int(not speaker.busy))
            # Environments go first, so that as many turns as can be share the model's next pass.
            for episode, answer in answers or speaker.advance():
                self._go_on(episode, answer)

    def clear(self) -> None:
        """After an interrupt, or an error of our own."""
        for episode in self._scripts:
            environment = self.plays[episode].environment
            self._hosts.dismiss(episode, None if environment is None else environment.close)

    def _open(self, episode: int) -> None:
        [seed] = derive_seeds(1, self._seeds[episode], "environment")
        self._scripts[episode] = run_episode(self.plays[episode], self._worlds[episode].make, seed, self._max_turns)
        self._go_on(episode, None)

    def _go_on(self, episode: int, answer: Any) -> None:
        play, world = self.plays[episode], self._worlds[episode]
        steps = len(play.steps)
        try:
            wanted = self._scripts[episode].send(answer)
        except StopIteration:
            del self._scripts[episode]
            self._hosts.dismiss(episode)
            self._speaker.release(episode)
            if world.watchdog is not None and play.fault is not None:
                world.watchdog.see(ENVIRONMENT, play.problem.id, play.fault)
            return
        # One turn shows that it can work. Whole episodes would mislead, since those that fail are the first to end.
        if world.watchdog is not None and len(play.steps) > steps:
            world.watchdog.see(ENVIRONMENT, play.problem.id, None)
        if isinstance(wanted, TurnRequest):
            self._speaker.ask(episode, self._seeds[episode], play, wanted)
        else:
            self._hosts.call(episode, wanted, world.instant)
