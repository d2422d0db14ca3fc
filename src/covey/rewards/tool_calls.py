"""Rewards for tool calls: ToolRL's (arXiv 2504.13958), and the Berkeley Function Calling Leaderboard's.

The Berkeley Function Calling Leaderboard's rules for its single-turn Python sets.

A problem's columns hold `function`, the schemas, and `ground_truth`: for each call, `{name: {parameter: options}}`.
The options are the accepted values. A dict among them gives options for each of its keys in turn.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from covey.chat.tool_calls import (
    MAX_CALLS,
    MAX_DEPTH,
    MalformedCalls,
    ToolCall,
    calls_made,
    read_calls,
    same_value,
    without_closed_thinking,
)
from covey.rewards.base import Reward
from covey.types import Problem, Response, Row

_TAG = re.compile(r"</?(?:think|tool_call|response)>")
_SECTIONS = {
    "think": r"<think>.*</think>",
    "tool_call": r"<tool_call>\n.*\n</tool_call>",
    "response": r"<response>.*</response>",
}


class _AgainstReference(Reward):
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


class ToolFormat(_AgainstReference):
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


class ToolCorrectness(_AgainstReference):
    """From -3 to 3, for the share of tool names, parameter names and values that match the reference's.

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
        most = 1 + sum(1 + len(call.parameters) for call in expected)
        return 6 * (names + paired) / most - 3


class ToolMatch(_AgainstReference):
    """1 for exactly the reference's calls, in any order; where it has none, for a `<response>` and no call."""

    def _compare(self, response: Response) -> float:
        expected = read_calls(response.problem.answer)
        if not expected:
            return float(_only_replies(response.text))
        made = calls_made(response.text)
        return float(len(made) == len(expected) and all(_count(c, made) == _count(c, expected) for c in expected))


def optimal_total(scores: Sequence[Sequence[float]]) -> float:
    """The highest total from pairing rows with columns, one to one."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(scores, maximize=True)
    return sum(scores[row][column] for row, column in zip(rows, columns, strict=True))


def _greedy_total(scores: Sequence[Sequence[float]]) -> float:
    """Each row in turn takes the first of its best free columns, if that earns anything."""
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
    """On multisets, so that a repeated call costs."""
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


OMITTED = ""
"""The option which means that a parameter may be left out."""

_TYPES = {
    "string": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
    "any": str,
}
_LOOSE = str.maketrans("'", '"', " ,./-_*^")


class BfclReward(Reward):
    """1 if the calls pair off with BFCL's accepted answers, in any order, else 0."""

    runs_inline: ClassVar[bool] = True

    def validate_problem(self, problem: Problem) -> str | None:
        return validate_bfcl_row(problem.columns)

    def score(self, response: Response) -> float | None:
        if self.validate_problem(response.problem):
            return None
        columns = response.problem.columns
        answers, made = columns["ground_truth"], calls_made(response.text)
        if len(made) != len(answers):
            return 0.0
        schemas = {function["name"]: function["parameters"] for function in columns["function"]}
        fits = [[_call_fits(call, answer, schemas) for call in made] for answer in answers]
        return float(optimal_total(fits) == len(answers))


def validate_bfcl_row(row: Row) -> str | None:
    """Why a row's `function` and `ground_truth` cannot be graded."""
    functions, answers = row.get("function"), row.get("ground_truth")
    if not isinstance(functions, list) or not all(map(_is_python_function, functions)):
        return f"'function' must list BFCL's schemas, each with a name and parameters of type {', '.join(_TYPES)}"
    if not isinstance(answers, list) or not 0 < len(answers) <= MAX_CALLS or not all(map(_is_answer, answers)):
        return f"'ground_truth' must list 1 to {MAX_CALLS} calls, each as {{name: {{parameter: [accepted values]}}}}"
    undefined = {name for answer in answers for name in answer} - {function["name"] for function in functions}
    return f"'ground_truth' calls {min(undefined)!r}, which is not in 'function'" if undefined else None


def _is_python_function(function: Any) -> bool:
    match function:
        case {"name": str(), "parameters": {"properties": dict(properties)} as schema}:
            return isinstance(schema.get("required", []), list) and all(map(_declared_type, properties.values()))
    return False


def _is_answer(answer: Any) -> bool:
    if not isinstance(answer, dict) or len(answer) != 1:
        return False
    (parameters,) = answer.values()
    return isinstance(parameters, dict) and _is_option(parameters, MAX_DEPTH)


def _is_option(option: Any, depth: int) -> bool:
    if isinstance(option, dict):
        return all(isinstance(options, list) and options and _is_option(options, depth) for options in option.values())
    if isinstance(option, list):
        return depth > 0 and all(_is_option(item, depth - 1) for item in option)
    return True


def _call_fits(call: ToolCall, answer: Mapping[str, Any], schemas: Mapping[str, Any]) -> bool:
    if call.name not in answer:
        return False
    accepted, schema = answer[call.name], schemas[call.name]
    properties = schema["properties"]
    return (
        _keys_fit(call.parameters, accepted)
        and set(schema.get("required", ())) <= call.parameters.keys() <= properties.keys()
        and all(_argument_fits(value, accepted[key], properties[key]) for key, value in call.parameters.items())
    )


def _keys_fit(given: Mapping[str, Any], accepted: Mapping[str, Any]) -> bool:
    needed = {key for key, options in accepted.items() if OMITTED not in options}
    return needed <= given.keys() <= accepted.keys()


def _argument_fits(value: Any, options: Sequence[Any], schema: Mapping[str, Any]) -> bool:
    declared, written = _declared_type(schema), _written_type(options)
    given = float if declared is float and type(value) is int else type(value)
    if written not in (declared, None):
        # Such as the name of a variable in place of a list: it must be written exactly.
        return given in (declared, written) and any(same_value(value, option) for option in options)
    if given is not declared:
        return False
    if given is list:
        item_type = _declared_type(schema.get("items"))
        if item_type and not any(_items_typed(value, item_type, option) for option in options):
            return False
        options = [[] if option == OMITTED else option for option in options]
    return any(_matches(value, option) for option in options)


def _items_typed(items: Sequence[Any], declared: type, option: Any) -> bool:
    """Inside a list, BFCL takes no integer for a float, unless the option has one or is no list."""
    return not isinstance(option, list) or all(type(item) in (declared, _written_type(option)) for item in items)


def _matches(value: Any, option: Any) -> bool:
    if isinstance(value, str) and isinstance(option, str):
        return value.translate(_LOOSE).lower() == option.translate(_LOOSE).lower()
    if isinstance(value, list) and isinstance(option, list):
        return len(value) == len(option) and all(map(_matches, value, option))
    if isinstance(value, dict) and isinstance(option, dict):
        return _keys_fit(value, option) and all(any(_matches(value[key], o) for o in option[key]) for key in value)
    return same_value(value, option)


def _declared_type(schema: Any) -> type | None:
    return _TYPES.get(str(schema.get("type"))) if isinstance(schema, dict) else None


def _written_type(options: Sequence[Any]) -> type | None:
    return next((type(option) for option in options if option != OMITTED), None)
