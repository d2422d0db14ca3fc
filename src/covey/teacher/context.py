"""What the teacher is shown before each response.

By default that is the student's context, id for id, even if the teacher has another chat template or default system
prompt. The student is to learn what the teacher does in the student's place, and an agent's turns have only ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from covey.chat_format.renderer import ChatRenderer
from covey.data.prompts import with_opening
from covey.data.template import Template
from covey.errors import InputError
from covey.types import Episode, Group, Message, Problem, Turn, pieces_of
from covey.utils.text import common_prefix

_KEY = "teacher.prompt_template"


@dataclass(frozen=True)
class _Swap:
    """The start of the student's context, up to the last token that the template changes, and the teacher's start."""

    student: tuple[int, ...]
    teacher: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TeacherView:
    """Rewrites the student's turns into those that the teacher scores."""

    renderer: ChatRenderer
    """The student's."""
    template: str | None
    vocabulary: int
    """The number of token ids that the teacher has. A student that is padded to more may sample an id beyond them."""
    context: int | None
    """The most tokens that the teacher can score in one turn, with its context."""

    def of(self, group: Group) -> Group:
        """Return the group as the teacher sees it. Ids that it does not have stand for no text, and are left out."""
        swaps: dict[str, _Swap] = {}

        def seen(episode: Episode) -> Episode:
            if (key := repr(episode.opening)) not in swaps:
                swaps[key] = self._swap(group.problem, episode.opening)
            turns = (self._turn(group.problem, turn, swaps[key]) for turn in pieces_of(episode.turns))
            return replace(episode, turns=tuple(turns))

        return replace(group, episodes=tuple(map(seen, group.episodes)))

    def check(self, problem: Problem, max_new_tokens: int) -> None:
        """Raise `InputError` unless the teacher could score the longest first reply to this problem."""
        swap, longest = self._swap(problem, ()), len(self.renderer.encode(problem)) + max_new_tokens
        longest = min(longest, self.renderer.context or longest)
        self._check_length(problem, longest + len(swap.teacher) - len(swap.student))

    def privileged(self, problem: Problem) -> Problem:
        """Return the problem with the teacher's prompt."""
        if self.template is None:
            return problem
        try:
            template = Template(self.template, problem.columns, _KEY)
            return replace(problem, prompt=template.apply(problem.prompt, problem.columns))
        except InputError as error:
            raise InputError(f"{problem.id}: {error}") from None

    def _swap(self, problem: Problem, opening: Sequence[Message]) -> _Swap:
        if self.template is None:
            return _Swap((), ())
        student, teacher = (
            self.renderer.encode(replace(each, prompt=with_opening(each.prompt, opening)) if opening else each)
            for each in (problem, self.privileged(problem))
        )
        # Later turns may write the end of the first prompt differently, as when a template drops a `<think>` from it.
        same_end = common_prefix(student[::-1], teacher[::-1])
        return _Swap(student[: len(student) - same_end], teacher[: len(teacher) - same_end])

    def _turn(self, problem: Problem, turn: Turn, swap: _Swap) -> Turn:
        if turn.prompt_ids[: len(swap.student)] != swap.student:
            raise InputError(
                f"{_KEY}: a turn of {problem.id} does not start with the problem's prompt, so the teacher's cannot "
                f"take its place; the chat template may rewrite the first message in later turns"
            )
        prompt, response = map(self._known, (swap.teacher + turn.prompt_ids[len(swap.student) :], turn.response_ids))
        self._check_length(problem, len(prompt) + len(response))
        return replace(turn, prompt_ids=prompt, response_ids=response)

    def _known(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return ids if max(ids) < self.vocabulary else tuple(token for token in ids if token < self.vocabulary)

    def _check_length(self, problem: Problem, tokens: int) -> None:
        if self.context is not None and tokens > self.context:
            raise InputError(
                f"{problem.id}: the teacher can score {self.context:,} tokens, and its prompt with a response comes "
                f"to {tokens:,}; lower rollout.max_new_tokens, rollout.max_prompt_tokens or rollout.max_episode_tokens"
            )
