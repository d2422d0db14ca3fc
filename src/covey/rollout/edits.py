"""Applying an algorithm's edits to sampled groups, and building episodes from reference solutions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.algorithm.parts import EpisodeEdit, GroupEdit, Part
from covey.chat.conversation import Conversation, DemonstrationEncoder
from covey.chat.renderer import ChatRenderer
from covey.data import prompts
from covey.errors import InputError, brief
from covey.rewards.grader import Grader
from covey.rewards.success import SuccessCriterion
from covey.rollout.client import ExpertBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, EpisodeState, run_episodes
from covey.rollout.worker import as_episodes, as_response
from covey.tasks.demonstrations import Demonstrations
from covey.types import Demonstration, Episode, Group, Message, Problem, Turn
from covey.utils.distributed import Ranks


@dataclass(frozen=True)
class TurnEncoder:
    renderer: ChatRenderer
    transcriber: DemonstrationEncoder

    def turns(self, problem: Problem, opening: Sequence[Message], turns: Sequence[Turn]) -> Iterator[Turn]:
        """Each in the context that the turns before it make. One whose context or text is new loses its log-probs."""
        if opening:
            problem = replace(problem, prompt=prompts.with_opening(problem.prompt, opening))
        conversation = Conversation(self.renderer, problem)
        for number, turn in enumerate(turns, 1):
            context, reply = conversation.ids, turn.response_ids
            if not reply or self.renderer.decode(reply) != turn.text:
                reply = self._encoded(problem, conversation.messages, turn)
            if (context, reply) == (turn.prompt_ids, turn.response_ids):
                yield turn
            else:
                yield replace(turn, prompt_ids=context, response_ids=reply, logprobs=(), entropies=())
            if number < len(turns):
                conversation.add(turn.text, reply, turn.observation)

    def _encoded(self, problem: Problem, before: Sequence[Message], turn: Turn) -> tuple[int, ...]:
        shown = Demonstration(
            problem=problem,
            messages=[*before, {"role": "assistant", "content": turn.text}],
            imitated=(len(before),),
            prefilled=before[-1]["role"] == "assistant",
        )
        [written] = self.transcriber.turns(shown)
        return written.response_ids[:-1] if turn.truncated else written.response_ids


def fits(turns: Sequence[Turn], context: int | None) -> bool:
    return context is None or all(len(turn.prompt_ids) + len(turn.response_ids) <= context for turn in turns)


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
        expert = ExpertBackend({name: [turn.text for turn in turns] for name, turns in written.items()})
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


@dataclass(frozen=True, kw_only=True)
class Editor:
    reteller: TurnEncoder
    judge: SuccessCriterion
    context: int | None
    demonstrator: Demonstrator | None

    def with_demonstrations(
        self, groups: Sequence[Group], seeds: Sequence[int], step: int, ranks: Ranks
    ) -> list[Group]:
        """Ranks share the work and each gets all, so they agree even where a reward is left to chance."""
        if (demonstrator := self.demonstrator) is None:
            return list(groups)
        own = list(zip((group.problem for group in groups), seeds, strict=True))[ranks.rank :: ranks.size]
        shares = ranks.run_on_all(lambda: demonstrator.episodes(own, step))
        found = (shares[place % ranks.size][place // ranks.size] for place in range(len(groups)))
        return [replace(g, demonstration=None if isinstance(e, str) else e) for g, e in zip(groups, found, strict=True)]

    def edited(self, group: Group, each: EpisodeEdit | None, whole: GroupEdit | None) -> Group:
        if each is not None:  # an episode whose environment failed may have no reply at all
            group = self._with(group, [e if e.ending == "failed" else each(e) for e in group.episodes], each)
        return group if whole is None else self._with(group, whole(group), whole)

    def _with(self, group: Group, given: Any, part: Part) -> Group:
        size = len(group.episodes)
        if not isinstance(given, list | tuple) or len(given) != size:
            raise InputError(f"algorithm: {part.name} returned {brief(given)}, not a list of {size} episodes")
        for episode in given:
            if not isinstance(episode, Episode) or not episode.turns:
                raise InputError(f"algorithm: {part.name} returned {brief(episode)}, not a covey.Episode with turns")
        episodes = tuple(self._settled(group, old, new) for old, new in zip(group.episodes, given, strict=True))
        return self.judge.judged([replace(group, episodes=episodes)])[0]

    def _settled(self, group: Group, old: Episode, new: Episode) -> Episode:
        """An edit that leaves the episode too long for the context is not made."""
        if new == old or any(new is episode for episode in group.episodes):
            return new
        if new is not group.demonstration:
            turns = tuple(self.reteller.turns(group.problem, new.opening, new.turns))
            new = replace(new, turns=turns, origin="edited")
        return new if fits(new.turns, self.context) else old
