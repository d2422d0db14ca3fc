"""Reference solutions as graded episodes: from a column of the data, or played by an environment's expert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from covey.errors import InputError
from covey.rewards.grader import Grader
from covey.rollout.config import RolloutConfig
from covey.rollout.expert import ExpertClient
from covey.rollout.play import EpisodeState
from covey.rollout.player import EnvFactory, run_episodes
from covey.rollout.retelling import TurnEncoder, fits
from covey.rollout.sampler import as_episodes, as_response
from covey.tasks.demonstrations import Demonstrations
from covey.types import Episode, Problem, Turn

_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Demonstrator:
    columns: Mapping[str, Demonstrations]
    """By source. One that has none is played by its expert."""
    worlds: Mapping[str, EnvFactory]
    reteller: TurnEncoder
    grader: Grader
    config: RolloutConfig
    context: int | None
    max_steps: int

    def episodes(self, starts: Sequence[tuple[Problem, int]], step: int) -> list[Episode | str]:
        """For each problem and seed its demonstration, or why it has none."""
        found = [play if isinstance(play, str) else self._checked(play) for play in self._plays(starts)]
        plays = [play for play in found if isinstance(play, EpisodeState)]
        grades = self.grader.grade(list(map(as_response, plays)), step=step, max_steps=self.max_steps, watched=False)
        graded = (replace(episode, origin="demonstration") for episode in as_episodes(plays, grades, self.grader))
        return [play if isinstance(play, str) else next(graded) for play in found]

    def _plays(self, starts: Sequence[tuple[Problem, int]]) -> list[EpisodeState | str]:
        """In an environment a column's replies are played too, since only it can say what they earn."""
        written: dict[str, Sequence[Turn]] = {}
        found: dict[int, EpisodeState | str] = {}
        for place, (problem, _) in enumerate(starts):
            try:
                if problem.source in self.columns:
                    written[problem.id] = self.reteller.transcriber.turns(self.columns[problem.source].of(problem))
                if problem.source not in self.worlds:
                    found[place] = EpisodeState(problem=problem, turns=list(written[problem.id]))
            except InputError as error:
                found[place] = str(error)
        expert = ExpertClient({name: [turn.text for turn in turns] for name, turns in written.items()})
        rest, config = [start for place, start in enumerate(starts) if place not in found], self.config
        played = iter(
            run_episodes(rest, self.worlds, expert, config, config.max_environments or _AT_ONCE, config.max_turns)
        )
        return [found[place] if place in found else next(played) for place in range(len(starts))]

    def _checked(self, play: EpisodeState) -> EpisodeState | str:
        """It must be an episode that the model could have sampled."""
        problem, most = play.problem, self.config.max_new_tokens
        if play.fault is not None:
            return f"{problem.id}: {play.fault.summary}"
        if play.ending is None and len(play.turns) > 1:
            return f"{problem.id}: the solution has {len(play.turns)} replies, but the task has one turn"
        try:
            turns = list(self.reteller.turns(problem, play.opening, play.turns))
        except InputError as error:
            return str(error)
        if (longest := max(len(turn.response_ids) for turn in turns)) > most:
            return f"{problem.id}: the solution has {longest} tokens, and rollout.max_new_tokens is {most}"
        if not fits(turns, self.context):
            return f"{problem.id}: the solution does not fit in an episode of {self.context} tokens"
        return replace(play, turns=[replace(turn, logprobs=(), entropies=()) for turn in turns])
