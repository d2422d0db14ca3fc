"""Python functions as tools, the environment that runs them, and the built-in tools."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Context, Decimal
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from covey.envs.base import Environment
from covey.errors import InputError, RunError, describe_unknown
from covey.redaction import map_settings, redact_setting, redact_text
from covey.rewards import expressions
from covey.rewards.failures import Watchdog
from covey.rewards.results import Fault
from covey.types import Message, Problem, Step
from covey.utils import aio, plugins
from covey.utils.sandbox import Sandbox
from covey.utils.settings import describe

TOOLS = {"calculator": "covey.envs.tools:calculator", "python": "covey.envs.tools:python"}
MAX_RESULT_CHARACTERS = 4000
MAX_CALLS_PER_REPLY = 16

_PYTHON_TIMEOUT = 10.0  # seconds
_CALCULATOR_DIGITS = 12
_PROBLEM = (Problem, Problem | None)


class Tool:
    """A function that the model can call, with a JSON schema built from its signature and docstring.

    A parameter that is annotated `Problem` gets the episode's problem, and is hidden from the model.
    """

    def __init__(self, given: str | Callable[..., Any]) -> None:
        if isinstance(given, str) and given not in TOOLS and not plugins.is_plugin(given):
            raise InputError(describe_unknown("tool", given, TOOLS))
        self.function = plugins.load(TOOLS.get(given, given)) if isinstance(given, str) else given
        if not callable(self.function) or inspect.isclass(self.function):
            raise InputError(f"{given} is not a function")
        self.name = plugins.short_name(self.function)
        self.is_built_in = isinstance(given, str) and given in TOOLS

        def arguments(*_: Any, **named: Any) -> dict[str, Any]:
            return named

        try:
            # It stands in for the function, so that bad arguments are told apart from the function's own errors.
            signature = inspect.signature(self.function, eval_str=True)
            self.problem_parameters = [name for name, p in signature.parameters.items() if p.annotation in _PROBLEM]
            shown = [p for name, p in signature.parameters.items() if name not in self.problem_parameters]
            signature = signature.replace(parameters=shown)
            hints = {name: p.annotation for name, p in signature.parameters.items() if p.annotation is not p.empty}
            vars(arguments)["__signature__"], arguments.__annotations__ = signature, hints
            self._arguments: TypeAdapter[dict[str, Any]] = TypeAdapter(cast(Any, arguments))
            self.schema = _schema(self.name, inspect.getdoc(self.function) or "", self._arguments.json_schema())
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"the arguments of {self.name} cannot be described in JSON: {cause}") from None

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Convert arguments to the function's annotated types, or raise `ValidationError`."""
        return self._arguments.validate_python(arguments)


def redacted_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool's schema for saving, without a secret that is the default of an argument such as `api_key`."""
    return map_settings(schema, lambda path, v: redact_setting(path[:-1], v) if path[-1] == "default" else v)


def _schema(name: str, docstring: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Build an OpenAI-style function schema, with descriptions from the docstring and its `Args:` section."""
    if arguments.get("type") != "object":
        raise TypeError("every parameter must accept a keyword argument")
    summary, *rest = re.split(r"^(?:Args|Arguments|Returns|Raises):\s*$", docstring, flags=re.MULTILINE)
    lines = re.findall(r"^( +)(\w+)(?: \(.*?\))?: *(.*(?:\n\1 +.*)*)", "".join(rest), flags=re.MULTILINE)
    descriptions = {argument: " ".join(text.split()) for _, argument, text in lines}
    for argument, schema in arguments["properties"].items():
        schema.pop("title", None)
        schema.setdefault("description", descriptions.get(argument, ""))
    arguments.pop("additionalProperties", None)
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": arguments}}


class ToolEnv(Environment):
    """Runs the tool calls in each reply. The episode ends at the first reply that calls no tool."""

    def __init__(
        self,
        problem: Problem,
        seed: int,
        tools: Sequence[Tool],
        max_calls: int = MAX_CALLS_PER_REPLY,
        watchdog: Watchdog | None = None,
    ) -> None:
        super().__init__(problem, seed)
        self._tools, self._max_calls, self._watchdog = {tool.name: tool for tool in tools}, max_calls, watchdog

    def step(self, reply: str) -> Step:
        calls, error = self.message.get("tool_calls", ()), self.message.get("tool_call_error")
        if len(calls) > self._max_calls:
            error = f"a reply may make at most {self._max_calls} call{'s' * (self._max_calls > 1)}"
        if error:  # said by the user, since templates refuse a result that answers no call
            return Step(f"<tool_response>Error: {error}</tool_response>", invalid=True)
        results = [self._run(**call["function"]) for call in calls]
        messages: list[Message] = [
            {"role": "tool", "name": call["function"]["name"], "content": text, "tool_call_id": call["id"]}
            for call, (text, _) in zip(calls, results, strict=True)
        ]
        return Step(messages, done=not calls, invalid=not all(valid for _, valid in results))

    def _run(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Return a call's result, and whether the call was valid. An exception from the tool becomes its result."""
        if name not in self._tools:
            return f"Error: {describe_unknown('tool', name[:100], self._tools)}", False
        tool = self._tools[name]
        try:
            arguments = tool.validate(arguments)
        except ValidationError as error:
            return f"Error: {describe(error)}"[:MAX_RESULT_CHARACTERS], False
        fault = None
        try:
            result = tool.function(**{**arguments, **dict.fromkeys(tool.problem_parameters, self.problem)})
            result = aio.run(result) if inspect.isawaitable(result) else result
        except RunError:  # no fault of the model's, such as a sandbox that does not start
            raise
        except Exception as error:
            result, fault = redact_text(f"Error: {type(error).__name__}: {error}"), Fault.of(error)
        if self._watchdog is not None and not tool.is_built_in:  # a built-in raises only on bad arguments
            self._watchdog.record_tool(tool.name, self.problem.id, fault)
        return as_result(result), True


def as_result(result: Any) -> str:
    """Return what a tool returned as the text that the model is shown."""
    text = json.dumps(result, default=str) if isinstance(result, dict | list) else str(result)
    text = text[:MAX_RESULT_CHARACTERS] + " [cut off]" * (len(text) > MAX_RESULT_CHARACTERS)
    return text.encode(errors="replace").decode()


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets, such as (3 + 5) / 2.
    """
    if (value := expressions.evaluate(expression)) is None:
        raise ValueError("write only numbers, + - * / and brackets, and do not divide by zero")
    if value.denominator == 1:
        return str(value.numerator)
    return f"{Context(prec=_CALCULATOR_DIGITS).divide(Decimal(value.numerator), Decimal(value.denominator)):f}"


def python(code: str) -> str:
    """Run a Python program, and return what it prints. It has only the standard library, and keeps nothing.

    Args:
        code: The program.
    """
    result = Sandbox().run(code, seconds=_PYTHON_TIMEOUT)
    if result.exit_code is None:
        return f"Error: the program took more than {_PYTHON_TIMEOUT:g} seconds"
    if result.exit_code == 0:
        return result.stdout.strip() or "The program printed nothing."
    cause = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.exit_code}"
    return f"Error: {cause}\n{result.stdout}".strip()
