"""Edits that change sampled episodes and groups before training."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from covey.algorithm.parts import EpisodeEdit, GroupEdit
from covey.types import Episode, Group, Turn

_Fraction = Annotated[float, Field(ge=0, le=1)]


class Hapo(GroupEdit):
    """Replaces the worst response of a struggling group with a reference solution. HAPO, arXiv 2603.11321.

    It applies when (1 + successes)/(2 + K) < threshold. In our reading of the paper, the solution must score higher
    than the response that it replaces, and is then trained on like any other response.
    """

    needs: ClassVar[tuple[str, ...]] = ("demonstration",)
    uses_rewards: ClassVar[bool] = True

    threshold: _Fraction = 0.8
    """A group whose estimated success rate is below it gets the solution."""

    def __call__(self, group: Group) -> Sequence[Episode]:
        episodes, demonstration = list(group.episodes), group.demonstration
        outcomes = [outcome for outcome in group.outcomes if outcome is not None]
        confidence = (1 + sum(min(max(outcome, 0), 1) for outcome in outcomes)) / (2 + len(outcomes))
        totals = [(total, k) for k, episode in enumerate(episodes) if (total := group.total(episode)) is not None]
        if demonstration is not None and totals and confidence < self.threshold:
            (lowest, worst), demonstration_total = min(totals), group.total(demonstration)
            if demonstration_total is not None and demonstration_total > lowest:
                episodes[worst] = demonstration
        return episodes


class Cleaner(EpisodeEdit):
    """Removes failed tool calls that are followed by a successful retry. CLEANER, arXiv 2601.15141.

    The paper edits during sampling. We edit the finished episode, which keeps its rewards.
    """

    retries: PositiveInt = 3
    """The successful call must come within this many calls of the first failure."""
    similarity: _Fraction = 0.5
    """If the first failed call and the successful one are at least this similar (difflib's ratio), the first turn's
    reasoning is kept with the successful call. Otherwise the failed turns are removed entirely."""
    error: re.Pattern[str] = re.compile(r"(^|<tool_response>)Error:")
    """A call counts as failed if it is invalid or its result matches this regular expression."""

    def __call__(self, episode: Episode) -> Episode:
        kept: list[Turn] = []
        failures: list[Turn] = []
        for turn in episode.turns:
            if turn.invalid or any(self.error.search(str(message.get("content"))) for message in turn.observation):
                failures.append(turn)
                continue
            recovered = 0 < len(failures) <= self.retries and turn.observation  # a final answer is no call
            kept += [self._repaired(failures[0], turn)] if recovered else [*failures, turn]
            failures = []
        return replace(episode, turns=(*kept, *failures))

    def _repaired(self, failed: Turn, working: Turn) -> Turn:
        (reasoning, wrong), (_, right) = _reasoning_and_call(failed.text), _reasoning_and_call(working.text)
        similar = SequenceMatcher(None, wrong, right).ratio() >= self.similarity
        return replace(working, text=reasoning + right) if similar else working


def _reasoning_and_call(text: str) -> tuple[str, str]:
    """Split a reply at its `<tool_call>` tag or, if there is none, after `</think>`."""
    thought = text.index("</think>") + len("</think>") if "</think>" in text else 0
    start = max(text.find("<tool_call>", thought), thought)
    return text[:start], text[start:]
