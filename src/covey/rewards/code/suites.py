"""Reading a problem's test suite, and extracting the code to test from a response."""

import ast
import builtins
import json
import keyword
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError, brief, unknown

MAX_TESTS = 10_000

_FORMS = "should be a table or JSON text with `inputs` and `outputs`, or with `fn_name` and `tests`"
_FUNCTION_KEYS = ("fn_name", "tests", "setup", "starter", "fixtures")
_GIVEN_TO_TESTS = {"candidate", "math", "sys", "json", "equals_json"}


@dataclass(frozen=True, kw_only=True)
class StdioSuite:
    tests: tuple[tuple[str, str], ...]
    """Each is what the program reads and what it should print."""


@dataclass(frozen=True, kw_only=True)
class FunctionSuite:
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
    table = _from_json(answer) if isinstance(answer, str) else answer
    if not isinstance(table, Mapping):
        raise InputError(f"the tests {_FORMS}, not {brief(answer)}")
    table = {key: value for key, value in table.items() if value is not None}  # Parquet fills absent keys with null
    if "tests" in table:
        return _read_statements(table)
    inputs, outputs = _cases(table, "inputs"), _cases(table, "outputs")
    if len(inputs) != len(outputs):
        raise InputError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
    if table.get("fn_name"):
        tests = tuple(map(_call_test, inputs, outputs))
        return FunctionSuite(name=_function_name(table), tests=tests, starter="from typing import *\n")
    return StdioSuite(tests=tuple(zip(map(_lines, inputs), map(_lines, outputs), strict=True)))


def parse_python(source: Any, what: str) -> ast.Module:
    if not isinstance(source, str):
        raise InputError(f"{what} should be Python source, not {brief(source)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # published tests have escapes such as "\d"
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{what} is not valid Python: {error}") from None


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the tests {_FORMS}; {brief(text)} is not JSON: {error}") from None


def _cases(table: Mapping[str, Any], key: str) -> Sequence[Any]:
    if key not in table:
        raise InputError(f"the tests {_FORMS}; `{key}` is missing")
    cases = table[key]
    if not isinstance(cases, list | tuple) or not 1 <= len(cases) <= MAX_TESTS:
        raise InputError(f"`{key}` should be a list of 1 to {MAX_TESTS:,} tests, not {brief(cases)}")
    return cases


def _function_name(table: Mapping[str, Any]) -> str:
    name = table.get("fn_name")
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"`fn_name` should be the name of a function, not {brief(name)}")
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
        raise InputError(f"with `fn_name`, each of `inputs` should be a list of arguments, not {brief(given)}")
    return (
        f"result = candidate(*json.loads({json.dumps(given)!r}))\n"
        f"assert any(equals_json(result, value) for value in json.loads({json.dumps(accepted)!r}))"
    )


def _read_statements(table: Mapping[str, Any]) -> FunctionSuite:
    for key in table:
        if key not in _FUNCTION_KEYS:
            raise InputError(f"the tests have an {unknown('key', str(key), _FUNCTION_KEYS)}")
    name = _function_name(table)
    sources = {key: table.get(key, "") for key in ("setup", "starter", "fixtures")}
    trees = {key: parse_python(source, f"`{key}`") for key, source in sources.items()}
    known = {name, *_GIVEN_TO_TESTS, *names_bound(trees["setup"]), *names_bound(trees["starter"])}
    tests = [parse_python(test, f"test {number}") for number, test in enumerate(_cases(table, "tests"), 1)]
    return FunctionSuite(name=name, tests=tuple(_routed(test, name, known) for test in tests), **sources)


def _routed(test: ast.Module, name: str, known: set[str]) -> str:
    """The test's source, with arguments that it cannot build, such as `Pair(1, 2)`, left to the solution's process."""
    if not {name, "candidate"} & names_used(test):
        raise InputError(f"the test {brief(ast.unparse(test))} never calls {name}")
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


MAX_CODE_CHARACTERS = 200_000

_FENCE = "```"
_PYTHON = ("python", "python3", "py", "py3")
_READS = re.compile(r"input\(|open\(0|stdin(?! ?=)")  # an example of use may assign to stdin
_PRINTS = re.compile(r"print\(|stdout")
# Where a model that continues a function's body has gone on to something else.
_AFTER_BODY = re.compile(r"^(?!def |class |import |from |@|#|['\"]{3})\S", re.MULTILINE)


def extract_code(text: str, function: str | None = None, starter: str = "") -> str | None:
    """The one program that a response gives, or None.

    It is the last Python block that defines `function` (or, with none, that reads and prints, or failing that does
    either), else the last block, else the bare text. Indented code that does not define `function` continues `starter`.
    """
    answer = text.rpartition("</think>")[2].replace("\r\n", "\n")
    if "<think>" in answer:
        return None
    signs = [re.compile(rf"\bdef {re.escape(function)} ?\(")] if function else [_PRINTS, _READS]
    answer = _without_tags(answer, signs)
    blocks = _blocks(answer)
    code = max(reversed(blocks), key=lambda block: _shown(signs, block))
    solves = any(_shown(signs, code))
    # A body may be followed by a fence that closes a block which the prompt opened.
    if not solves and starter and _is_indented(answer) and not answer.lstrip().startswith(_FENCE):
        code = answer
    if not code.strip() or len(code) > MAX_CODE_CHARACTERS:
        return None
    others = [block for block in blocks if block is not code] if len(answer) <= MAX_CODE_CHARACTERS else []
    if starter and _is_indented(code) and not any(_shown(signs, code)):
        return starter + _AFTER_BODY.split(code, maxsplit=1)[0]
    return _with_definitions(_flush_left(code), others)


def _shown(signs: list[re.Pattern[str]], text: str) -> list[bool]:
    return [sign.search(text) is not None for sign in signs]


def _without_tags(text: str, signs: list[re.Pattern[str]]) -> str:
    """What the last `<answer>` tags hold, unless that only points to code outside them."""
    before, tag, rest = text.rpartition("<answer>")
    if not tag:
        return text
    inside, _, after = rest.partition("</answer>")
    outside = f"{before}\n{after}"
    if _FENCE in inside or ((any(_shown(signs, inside)) or _is_indented(inside)) and _statements(inside)):
        return inside
    return outside if _FENCE in outside or (any(_shown(signs, outside)) and _statements(outside)) else inside


def _with_definitions(code: str, others: list[str]) -> str:
    """The code, after what it uses from other blocks. Nothing else is taken, since they may be drafts or examples."""
    own = ast.Module(_statements(code) if others else [], [])
    offered = [statement for block in others for statement in _statements(block)]
    places = {name: place for place, statement in enumerate(offered) for name in _names_defined(statement)}
    known, taken = names_bound(own) | set(dir(builtins)), set()
    missing = names_used(own) - known
    while missing:
        known.add(name := missing.pop())
        place = places.get(name, places.get("*"))
        if place is not None and place not in taken:
            taken.add(place)
            missing |= names_used(offered[place]) - names_bound(offered[place]) - known
    with suppress(RecursionError, ValueError):
        return "\n".join([*(ast.unparse(offered[place]) for place in sorted(taken)), code])
    return code


def _names_defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    defines = isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)
    return names_bound(statement) if defines else set()


def _statements(code: str) -> list[ast.stmt]:
    """Empty for what is not Python."""
    with suppress(InputError):
        return parse_python(_flush_left(code), "the code").body if len(code) <= MAX_CODE_CHARACTERS else []
    return []


def _flush_left(code: str) -> str:
    # A block in a list is indented, and a tokenizer may leave a space before the first word.
    return textwrap.dedent(code) if _is_indented(code) else code.lstrip(" \n")


def _is_indented(text: str) -> bool:
    leading = text[: len(text) - len(text.lstrip())]
    return leading.rpartition("\n")[2].startswith(("  ", "\t"))


def _blocks(text: str) -> list[str]:
    """The blocks marked as Python, else the unmarked ones, else the text before any fence. One may be left open."""
    sections: list[tuple[str | None, list[str]]] = [(None, [])]
    for line in text.split("\n"):
        language, lines = sections[-1]
        before, fence, after = line.rpartition(_FENCE)
        if fence and language is not None and not after.strip():
            lines.append(before)
            sections.append((None, []))
        elif fence and language is None and _FENCE not in before.rstrip("`") and len(after.split()) <= 1:
            sections.append((after.strip().lower(), []))
        else:
            lines.append(line)
    for wanted in (_PYTHON, ("",)):
        blocks = ["\n".join(lines) for language, lines in sections if language in wanted]
        if blocks := [block for block in blocks if block.strip()]:
            return blocks
    return ["\n".join(sections[0][1])]
