"""Grades tool calls by the rules of the Berkeley Function Calling Leaderboard (BFCL) for its single-turn Python sets.

A problem's columns hold `function`, the schemas, and `ground_truth`: for each call, `{name: {parameter: options}}`.
The options are the accepted values. A dict among them gives options for each of its keys in turn.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from covey.chat_format.tool_calls import (
    MAX_CALLS,
    MAX_DEPTH,
    ToolCall,
    calls_made,
    same_value,
)
from covey.rewards.base import Reward
from covey.rewards.tool_calls import optimal_total
from covey.types import Problem, Response, Row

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
    """1 if the calls match BFCL's accepted answers one to one, in any order, else 0."""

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
    """Return the reason why a row's `function` and `ground_truth` cannot be graded, or None if they can be."""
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
    """Check the types of a list's items. BFCL accepts an integer for a float only if the option has one."""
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
