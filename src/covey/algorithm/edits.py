"""Changes to what was sampled, before it is trained on."""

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
    """If (1 + successes)/(2 + K) < threshold, a reference solution replaces the worst one. HAPO, arXiv 2603.11321.

    Our own reading: it must score above the response that it replaces, and is then trained on like the others.
    """

    needs: ClassVar[tuple[str, ...]] = ("demonstration",)

    threshold: _Fraction = 0.8
    """A group whose estimated success rate is below it gets the solution."""

    def __call__(self, group: Group) -> Sequence[Episode]:
        episodes, shown = list(group.episodes), group.demonstration
        outcomes = [outcome for outcome in group.outcomes if outcome is not None]
        confidence = (1 + sum(min(max(outcome, 0), 1) for outcome in outcomes)) / (2 + len(outcomes))
        totals = [(total, k) for k, episode in enumerate(episodes) if (total := group.total(episode)) is not None]
        if shown is not None and totals and confidence < self.threshold:
            (lowest, worst), offered = min(totals), group.total(shown)
            if offered is not None and offered > lowest:
                episodes[worst] = shown
        return episodes


class Cleaner(EpisodeEdit):
    """Cuts failed tool calls from an episode if one of the next `retries` calls works. CLEANER, arXiv 2601.15141.

    The paper edits while it samples. We edit the finished episode, which keeps the rewards that it earned.
    """

    retries: PositiveInt = 3
    """How many later calls may mend a failed one."""
    similarity: _Fraction = 0.5
    """If the first call and the one that worked are this alike (difflib's ratio), the first reasoning stays, with the
    working call. Otherwise the failed turns go whole."""
    error: re.Pattern[str] = re.compile(r"(^|<tool_response>)Error:")
    """A call has failed if it is invalid, or if its result matches this."""

    def __call__(self, episode: Episode) -> Episode:
        kept: list[Turn] = []
        failures: list[Turn] = []
        for turn in episode.turns:
            if turn.invalid or any(self.error.search(str(said.get("content"))) for said in turn.observation):
                failures.append(turn)
                continue
            recovered = 0 < len(failures) <= self.retries and turn.observation  # a final answer is no call
            kept += [self._mended(failures[0], turn)] if recovered else [*failures, turn]
            failures = []
        return replace(episode, turns=(*kept, *failures))

    def _mended(self, failed: Turn, working: Turn) -> Turn:
        (reasoning, wrong), (_, right) = _reasoning_and_call(failed.text), _reasoning_and_call(working.text)
        alike = SequenceMatcher(None, wrong, right).ratio() >= self.similarity
        return replace(working, text=reasoning + right) if alike else working


def _reasoning_and_call(text: str) -> tuple[str, str]:
    """The call starts at its tag, or else where the thinking ends."""
    thought = text.index("</think>") + len("</think>") if "</think>" in text else 0
    start = max(text.find("<tool_call>", thought), thought)
    return text[:start], text[start:]
