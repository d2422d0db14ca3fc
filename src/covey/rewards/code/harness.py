"""The two sandboxed programs that test a function. They run from this file's text, so it imports nothing of Covey's.

`serve` runs the model's code and answers calls. `judge`, in another sandbox, runs the tests and makes those calls.
Only plain data passes between them, so the model's code can do nothing to a verdict but return a value.
"""

import collections
import json
import math
import os
import sys

# `typing` is slow to import for a program started once per response.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

READY, LOADED, PASSED, WRONG, RAISED, LOST = "ready", "loaded", "passed", "wrong", "raised", "lost"
"""What the judge prints. `LOST` means that the model's process has gone, or does not keep to the protocol."""

_MAX_MESSAGE_BYTES = 16 * 2**20
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = (dict, collections.Counter, collections.OrderedDict)


class NotPlain(Exception):
    """Raised for a value that is not plain data, and so cannot pass between the sandboxes."""


def encode(value: "Any") -> "Any":
    """Convert a value to JSON types, with `[kind, content]` for those that JSON lacks.

    A subclass is encoded as its base class, unless it redefines `==`.
    """

    def is_a(kind: type) -> bool:
        return isinstance(value, kind) and type(value).__eq__ is kind.__eq__

    if value is None or any(map(is_a, (int, float, str))):
        return value
    for name, kind in _COLLECTIONS.items():
        if is_a(kind):
            return [name, [encode(item) for item in value]]
    if any(map(is_a, _MAPPINGS)):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    if is_a(bytes) or is_a(bytearray):
        return ["bytes", value.hex()]
    if is_a(complex):
        return ["complex", [value.real, value.imag]]
    if type(value).__module__ in ("fractions", "decimal") and hasattr(value, "as_integer_ratio"):
        return ["fraction", value.as_integer_ratio()]
    raise NotPlain


def decode(data: "Any") -> "Any":
    if data is None or isinstance(data, int | float | str):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "complex":
        return complex(*content)
    if kind == "fraction":
        from fractions import Fraction

        numerator, denominator = content
        return Fraction(numerator, denominator)
    return _COLLECTIONS[kind](map(decode, content))


class JsonChannel:
    """Exchanges lines of JSON over the socket that was passed as stdin, and replaces stdin with an empty file."""

    def __init__(self) -> None:
        descriptor = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._incoming = open(descriptor, "rb")  # noqa: SIM115
        self._outgoing = open(descriptor, "wb", closefd=False)  # noqa: SIM115

    def send(self, *message: object) -> None:
        self._outgoing.write(json.dumps(message).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> "Any":
        return json.loads(self._incoming.readline(_MAX_MESSAGE_BYTES))


def serve(name: str, starter: str, code: str, fixtures: str) -> None:
    """Load the model's code, and answer the judge's calls of the function `name`."""
    channel = JsonChannel()
    module = sys.modules["solution"] = type(sys)("solution")
    scope = vars(module)
    exec(starter, scope)
    scope.pop(name, None)
    exec(code, scope)
    exec(fixtures, scope)
    function = scope[name] if name in scope else getattr(scope["Solution"](), name)
    if _is_stub(function):
        return
    channel.send(LOADED)
    while True:
        kind, request = channel.receive()
        try:
            args, kwargs = decode(request) if kind == "values" else eval(request, {**scope, "_pack": _pack})
            result = function(*args, **kwargs)
        except Exception:
            channel.send(RAISED, None)
            continue
        try:
            channel.send("returned", encode(result))
        except (NotPlain, RecursionError):
            channel.send(WRONG, None)


def _pack(*args: object, **kwargs: object) -> object:
    return args, kwargs


def _is_stub(function: object) -> bool:
    """Whether all it does is return None, as when a response repeats the prompt or fills it with `pass`."""
    code = getattr(function, "__code__", None)
    if code is None or len(code.co_code) > 16:
        return False
    import dis

    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP", "RETURN_VALUE")]
    return all(step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None for step in steps)


class Failed(BaseException):
    """Ends a test with a verdict. It is no `Exception`, so that a test cannot catch it by accident."""


class Proxy:
    """Stands for the model's function in the tests."""

    def __init__(self) -> None:
        self._channel = JsonChannel()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._ask("values", encode((args, kwargs)))

    def has_loaded(self) -> bool:
        try:
            return self._channel.receive() == [LOADED]
        except Exception:
            return False

    def call_with_source(self, arguments: str) -> object:
        """Call the function with arguments given as source code, such as instances of a class that it defines."""
        return self._ask("source", f"_pack({arguments})")

    def _ask(self, kind: str, request: object) -> object:
        try:
            self._channel.send(kind, request)
            outcome, data = self._channel.receive()
            value = decode(data)
        except Exception:
            raise Failed(LOST) from None
        if outcome != "returned":
            raise Failed(outcome if outcome in (RAISED, WRONG) else LOST)
        return value


def judge(name: str, starter: str, setup: str, tests: tuple[str, ...]) -> None:
    """Run the tests against a `Proxy` of the model's function, and print one verdict per test."""
    verdicts, sys.stdout = sys.stdout, sys.stderr
    if any("random" in source for source in (setup, *tests)):
        import random

        random.seed(0)
    scope = {"math": math, "sys": sys, "json": json, "equals_json": equals_json}
    exec(starter, scope)
    exec(setup, scope)
    scope[name] = scope["candidate"] = proxy = Proxy()
    print(READY, file=verdicts, flush=True)
    print(LOADED if proxy.has_loaded() else LOST, file=verdicts, flush=True)
    for test in tests:
        print(_verdict(test, dict(scope)), file=verdicts, flush=True)


def _verdict(test: str, scope: dict[str, object]) -> str:
    try:
        exec(test, scope)
    except Failed as failure:
        return str(failure)
    except (NotPlain, NameError, ImportError):
        raise  # the test is at fault, whatever the function returned
    except Exception:
        return WRONG
    return PASSED


def equals_json(value: "Any", expected: "Any") -> bool:
    """Compare a value with one that was stored as JSON, which has no tuples and only text for keys."""
    if isinstance(expected, list):
        same_size = isinstance(value, list | tuple) and len(value) == len(expected)
        return same_size and all(map(equals_json, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        items = {str(key): item for key, item in value.items()}
        same_keys = len(value) == len(expected) and items.keys() == expected.keys()
        return same_keys and all(equals_json(items[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(value, int | float):
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=1e-6)
    return value == expected
