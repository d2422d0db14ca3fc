"""ToolRL's rewards (arXiv 2504.13958), which compare a response's tool calls with those of a reference output."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from covey.chat_format.tool_calls import (
    MalformedCalls,
    ToolCall,
    calls_made,
    read_calls,
    same_value,
    without_closed_thinking,
)
from covey.rewards.base import Reward
from covey.types import Problem, Response

_TAG = re.compile(r"</?(?:think|tool_call|response)>")
_SECTIONS = {
    "think": r"<think>.*</think>",
    "tool_call": r"<tool_call>\n.*\n</tool_call>",
    "response": r"<response>.*</response>",
}


class _ReferenceReward(Reward):
    """The base class of the rewards whose problem's answer is a reference output."""

    runs_inline: ClassVar[bool] = True

    def validate_problem(self, problem: Problem) -> str | None:
        if not isinstance(problem.answer, str) or _sections_of(problem.answer) == ["think"]:
            return "the answer must be a reference output with a <tool_call> or a <response> block"
        try:
            read_calls(problem.answer)
        except MalformedCalls as error:
            return f"in the reference output, {error}"
        return None

    def score(self, response: Response) -> float | None:
        return None if self.validate_problem(response.problem) else self._compare(response)

    def _compare(self, response: Response) -> float:
        raise NotImplementedError


class ToolFormat(_ReferenceReward):
    """1 for `<think>`, then `<tool_call>` and `<response>` where the reference has them, once each, else 0."""

    def _compare(self, response: Response) -> float:
        text = response.text.strip()
        sections = _sections_of(response.problem.answer)
        # The reasoning may name a tag, as some of ToolRL's references do, but may not hold a block.
        thought, closed, rest = text.partition("</think>")
        text = thought.replace("<tool_call>", " ").replace("<response>", " ") + closed + rest
        # Checked first: with each tag there only once, the pattern below cannot backtrack far.
        if _TAG.findall(text) != [tag for name in sections for tag in (f"<{name}>", f"</{name}>")]:
            return 0.0
        layout = "\n".join(_SECTIONS[name] for name in sections)
        return float(re.fullmatch(layout, text, re.DOTALL) is not None)


class ToolCorrectness(_ReferenceReward):
    """From -3 to 3, for the fraction of tool names, parameter names and values that match the reference's.

    6·(J(tool names) + Σ pair scores)/S_max − 3, where J is the Jaccard index, a pair of calls to one tool scores
    J(parameter names) + its equal values, and S_max = 1 + reference calls + reference parameters.
    It is 0, whatever the response, where the reference has no call.
    """

    right_at: ClassVar[float | None] = 3.0

    pairing: Literal["optimal", "greedy"] = "optimal"
    """How calls to one tool are paired: for the best total, as in the paper, or each reference call in turn with its
    first best match, as in the authors' code."""

    def _compare(self, response: Response) -> float:
        expected, made = read_calls(response.problem.answer), calls_made(response.text)
        if not expected:
            return 0.0
        if not made:
            return -3.0
        scores = [[_pair_score(reference, call) for call in made] for reference in expected]
        paired = optimal_total(scores) if self.pairing == "optimal" else _greedy_total(scores)
        names = _jaccard((call.name for call in expected), (call.name for call in made))
        max_score = 1 + sum(1 + len(call.parameters) for call in expected)
        return 6 * (names + paired) / max_score - 3


class ToolMatch(_ReferenceReward):
    """1 for exactly the reference's calls, in any order; where it has none, for a `<response>` and no call."""

    def _compare(self, response: Response) -> float:
        expected = read_calls(response.problem.answer)
        if not expected:
            return float(_only_replies(response.text))
        made = calls_made(response.text)
        return float(len(made) == len(expected) and all(_count(c, made) == _count(c, expected) for c in expected))


def optimal_total(scores: Sequence[Sequence[float]]) -> float:
    """Return the highest total score of a one-to-one assignment of rows to columns."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(scores, maximize=True)
    return sum(scores[row][column] for row, column in zip(rows, columns, strict=True))


def _greedy_total(scores: Sequence[Sequence[float]]) -> float:
    """Return the total when each row in turn takes its first best free column, if that scores above 0."""
    free = list(range(len(scores[0])))
    total = 0.0
    for row in scores:
        best = max(free, key=row.__getitem__, default=None)
        if best is not None and row[best] > 0:
            total += row[best]
            free.remove(best)
    return total


def _pair_score(reference: ToolCall, call: ToolCall) -> float:
    if call.name != reference.name:
        return 0.0
    shared = reference.parameters.keys() & call.parameters.keys()
    equal = sum(same_value(reference.parameters[key], call.parameters[key]) for key in shared)
    return _jaccard(reference.parameters, call.parameters) + equal


def _jaccard(left: Iterable[str], right: Iterable[str]) -> float:
    """Return the Jaccard index of two multisets, so that a repeated call lowers the score."""
    ours, theirs = Counter(iter(left)), Counter(iter(right))
    union = (ours | theirs).total()
    return (ours & theirs).total() / union if union else 1.0


def _count(call: ToolCall, calls: Iterable[ToolCall]) -> int:
    return sum(other.name == call.name and same_value(other.parameters, call.parameters) for other in calls)


def _sections_of(reference: str) -> list[str]:
    visible = without_closed_thinking(reference)
    return ["think", *(name for name in ("tool_call", "response") if f"<{name}>" in visible)]


def _only_replies(text: str) -> bool:
    visible = without_closed_thinking(text)
    reply, closed, _ = visible.partition("<response>")[2].partition("</response>")
    return bool(closed and reply.strip()) and "<tool_call>" not in visible
