"""Reads a problem's test suite from its answer."""

import ast
import json
import keyword
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError, describe_unknown, short_repr

MAX_TESTS = 10_000

_FORMS = "should be a table or JSON text with `inputs` and `outputs`, or with `fn_name` and `tests`"
_FUNCTION_KEYS = ("fn_name", "tests", "setup", "starter", "fixtures")
_GIVEN_TO_TESTS = {"candidate", "math", "sys", "json", "equals_json"}


@dataclass(frozen=True, kw_only=True)
class StdioSuite:
    """Tests of a program that reads standard input and prints its result."""

    tests: tuple[tuple[str, str], ...]
    """Pairs of standard input and expected output."""


@dataclass(frozen=True, kw_only=True)
class FunctionSuite:
    """Tests of a function called `name`."""

    name: str
    tests: tuple[str, ...]
    """Python statements that call the function, by its name or as `candidate`, and raise if it is wrong."""
    setup: str = ""
    """Runs before the tests, out of the solution's sight."""
    starter: str = ""
    """The code that the prompt gave. Both the solution and the tests can use what it defines."""
    fixtures: str = ""
    """Runs after the solution, in its process, to build arguments from its classes."""


Suite = StdioSuite | FunctionSuite


def read_suite(answer: Any) -> Suite:
    """Read a test suite from a table or JSON text. Raise `InputError` if it is malformed."""
    table = _from_json(answer) if isinstance(answer, str) else answer
    if not isinstance(table, Mapping):
        raise InputError(f"the tests {_FORMS}, not {short_repr(answer)}")
    table = {key: value for key, value in table.items() if value is not None}  # Parquet fills absent keys with null
    if "tests" in table:
        return _read_statements(table)
    inputs, outputs = _cases(table, "inputs"), _cases(table, "outputs")
    if len(inputs) != len(outputs):
        raise InputError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs; give one output per input")
    if table.get("fn_name"):
        tests = tuple(map(_call_test, inputs, outputs))
        return FunctionSuite(name=_function_name(table), tests=tests, starter="from typing import *\n")
    return StdioSuite(tests=tuple(zip(map(_lines, inputs), map(_lines, outputs), strict=True)))


def parse_python(source: Any, what: str) -> ast.Module:
    """Parse source code. `what` names it in the `InputError` that is raised if it is invalid."""
    if not isinstance(source, str):
        raise InputError(f"{what} should be Python source, not {short_repr(source)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # published tests have escapes such as "\d"
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{what} is not valid Python: {error}") from None


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the tests {_FORMS}; {short_repr(text)} is not JSON: {error}") from None


def _cases(table: Mapping[str, Any], key: str) -> Sequence[Any]:
    if key not in table:
        raise InputError(f"the tests {_FORMS}; `{key}` is missing")
    cases = table[key]
    if not isinstance(cases, list | tuple) or not 1 <= len(cases) <= MAX_TESTS:
        raise InputError(f"`{key}` should be a list of 1 to {MAX_TESTS:,} tests, not {short_repr(cases)}")
    return cases


def _function_name(table: Mapping[str, Any]) -> str:
    name = table.get("fn_name")
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"`fn_name` should be the name of a function, not {short_repr(name)}")
    return name


def _lines(case: Any) -> str:
    return "".join(f"{line}\n" for line in case) if isinstance(case, list) else str(case)


def _call_test(given: Any, expected: Any) -> str:
    if isinstance(given, str):  # a line of JSON for each argument, and JSON for the result
        given = [_from_json(line) for line in given.split("\n") if line.strip()]
        accepted = [_from_json(expected) if isinstance(expected, str) else expected]
    elif isinstance(given, list):  # APPS and TACO wrap some results in a list, and do not say which
        accepted = [expected, *expected] if isinstance(expected, list) and len(expected) == 1 else [expected]
    else:
        raise InputError(f"with `fn_name`, each of `inputs` should be a list of arguments, not {short_repr(given)}")
    return (
        f"result = candidate(*json.loads({json.dumps(given)!r}))\n"
        f"assert any(equals_json(result, value) for value in json.loads({json.dumps(accepted)!r}))"
    )


def _read_statements(table: Mapping[str, Any]) -> FunctionSuite:
    for key in table:
        if key not in _FUNCTION_KEYS:
            raise InputError(f"the tests have an {describe_unknown('key', str(key), _FUNCTION_KEYS)}")
    name = _function_name(table)
    sources = {key: table.get(key, "") for key in ("setup", "starter", "fixtures")}
    trees = {key: parse_python(source, f"`{key}`") for key, source in sources.items()}
    known = {name, *_GIVEN_TO_TESTS, *names_bound(trees["setup"]), *names_bound(trees["starter"])}
    tests = [parse_python(test, f"test {number}") for number, test in enumerate(_cases(table, "tests"), 1)]
    return FunctionSuite(name=name, tests=tuple(_defer_arguments(test, name, known) for test in tests), **sources)


def _defer_arguments(test: ast.Module, name: str, known: set[str]) -> str:
    """Return a test's source, rewritten so that the solution's process builds arguments such as `Pair(1, 2)`."""
    if not {name, "candidate"} & names_used(test):
        raise InputError(f"the test {short_repr(ast.unparse(test))} never calls {name}")
    known = known | names_bound(test)
    for call in [node for node in ast.walk(test) if isinstance(node, ast.Call)]:
        arguments = [*call.args, *call.keywords]
        used = {used_name for argument in arguments for used_name in names_used(argument)}
        if isinstance(call.func, ast.Name) and call.func.id in (name, "candidate") and used and not used & known:
            call.func = ast.Attribute(call.func, "call_with_source", ast.Load())
            call.args, call.keywords = [ast.Constant(", ".join(map(ast.unparse, arguments)))], []
    return ast.unparse(test)


def names_used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def names_bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name):
                names.add(name)
            case ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names
