"""Rewards for recalling rules and acting on them. Inspired by PA3 (arXiv 2603.14602); the details are ours."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from covey.paths import AbsolutePath
from covey.rewards.base import Reward
from covey.rewards.call_syntax import read_calls, without_closed_thinking
from covey.rewards.citations import Cited, check_citations, overlap, words_of
from covey.rewards.tool_calls import ToolMatch
from covey.rulebook import read_rules
from covey.types import Problem, Response

_Fraction = Annotated[float, Field(ge=0, le=1)]


class Citing(Reward):
    """A reward that checks the reasoning's citations against a rulebook."""

    runs_inline: ClassVar[bool] = True

    rulebook: AbsolutePath | None = None
    """A policy or a rules file. By default the run's rules under `covey recall train`, and elsewhere each row's
    `rulebook`, a table of ids and texts."""
    min_overlap: _Fraction = 1.0
    """Below 1, a paraphrase passes if it has this F1 score on words and the same numbers. So does a rule with a "not"
    added."""

    def check(self) -> None:
        if self.rulebook is not None:
            _rules_in(self.rulebook)

    def fault_in(self, problem: Problem) -> str | None:
        if not self._rules(problem):
            return "set this reward's `rulebook` to a rules file, or give each row a `rulebook` of ids and texts"
        return None

    def cited(self, problem: Problem, text: str) -> Cited:
        return check_citations(text, self._rules(problem), self.min_overlap)

    def _rules(self, problem: Problem) -> Mapping[str, str]:
        if self.rulebook is not None:
            return _rules_in(self.rulebook)
        table = problem.columns.get("rulebook")
        if not isinstance(table, Mapping):
            return {}
        return {str(id): text for id, text in table.items() if isinstance(text, str)}


class PolicyRecall(Citing):
    """The Jaccard index of the rules that the reasoning cites and the row's `rules`.

    |S ∩ T| / |S ∪ T|, and 1 if both are empty. An invented citation is in S and never in T.
    """

    right_at: ClassVar[float | None] = 1.0

    def fault_in(self, problem: Problem) -> str | None:
        if fault := super().fault_in(problem):
            return fault
        if (relevant := relevant_rules(problem)) is None:
            return "the row needs `rules`, a list of the ids that apply, which may be empty"
        if missing := relevant - self._rules(problem).keys():
            return f"`rules` has {min(missing)!r}, which the rulebook lacks"
        return None

    def score(self, response: Response) -> float | None:
        relevant = relevant_rules(response.problem)
        if relevant is None or self.fault_in(response.problem):
            return None
        cited = self.cited(response.problem, response.text)
        union = len(cited.real | relevant) + len(cited.invented)
        return len(cited.real & relevant) / union if union else 1.0


class Hallucination(Citing):
    """From -1 to 0: minus the share of cited rules that do not exist or are misquoted."""

    right_at: ClassVar[float | None] = None

    def score(self, response: Response) -> float | None:
        if self.fault_in(response.problem):
            return None
        cited = self.cited(response.problem, response.text)
        return -len(cited.invented) / max(1, len(cited))


class Action(ToolMatch):
    """1 for exactly the reference's calls; where it has none, for a `<response>` that shares enough of its words."""

    min_overlap: _Fraction = 0.5
    """The F1 score on words that a reply needs. At 0 any reply will do."""

    def _compare(self, response: Response) -> float:
        matches, reference = super()._compare(response), response.problem.answer
        if not matches or read_calls(reference):
            return matches
        return float(overlap(_reply_in(response.text), _reply_in(reference)) >= self.min_overlap)


def recall_rewards(reply_overlap: float | None = None) -> tuple[dict[str, Any], ...]:
    """The default mix. `action` decides what is correct."""
    return (
        {"name": "action"} | ({} if reply_overlap is None else {"min_overlap": reply_overlap}),
        {"name": "policy-recall"},
        {"name": "hallucination"},
        {"name": "tool-format", "weight": 0.1},
        {"name": "length", "weight": 0.1},
    )


def relevant_rules(problem: Problem) -> frozenset[str] | None:
    ids: Any = problem.columns.get("rules")
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, list | tuple) and all(isinstance(id, str | int) for id in ids):
        return frozenset(map(str, ids))
    return None


def _reply_in(text: str) -> list[str]:
    """Of every block, so that a second one is no free second guess."""
    blocks = without_closed_thinking(text).split("<response>")[1:]
    return [word for block in blocks for word in words_of(block.partition("</response>")[0])]


def _rules_in(path: str) -> Mapping[str, str]:
    return _read_once(path, os.stat(path).st_mtime_ns if os.path.isfile(path) else 0)


@functools.lru_cache(maxsize=8)
def _read_once(path: str, changed: int) -> Mapping[str, str]:
    return {rule.id: rule.text for rule in read_rules(Path(path))}
