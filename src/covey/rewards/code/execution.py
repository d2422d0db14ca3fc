"""Runs a response's code against a test suite. Expected values never enter the sandbox that holds that code."""

import math
import re
import socket
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from covey.errors import RunError
from covey.rewards.code.extraction import extract_code
from covey.rewards.code.harness import LOADED, LOST, PASSED, RAISED, READY, WRONG
from covey.rewards.code.suites import FunctionSuite, StdioSuite, Suite
from covey.utils.sandbox import Sandbox

MAX_TIMEOUTS = 2
"""After this many timeouts, the remaining tests count as failed without being run."""

_TIMED_OUT, _SILENT = "timed out", "silent"
_SETUP_SECONDS = 30.0
_HARNESS = Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
_FAILED_TO_COMPILE = re.compile(r'^  File "<program>", line [0-9]+$', re.MULTILINE)  # a frame would add ", in f"
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")

Verdicts = Generator[str, None, None]


@dataclass(frozen=True, kw_only=True)
class TestOutcome:
    """The fraction of tests passed, and whether the code was missing, raised an error or timed out."""

    pass_rate: float
    has_bug: bool


def grade(text: str, suite: Suite, sandbox: Sandbox, seconds: float) -> TestOutcome:
    """Extract the code from a response and run every test on it, with a limit of `seconds` per test."""
    code = extract_code(text) if isinstance(suite, StdioSuite) else extract_code(text, suite.name, suite.starter)
    if code is None:
        return TestOutcome(pass_rate=0.0, has_bug=True)
    if isinstance(suite, StdioSuite):
        verdicts = _collect_verdicts(_run_program(code, suite, sandbox, seconds))
    else:
        verdicts = _collect_verdicts(_run_function(code, suite, sandbox, seconds))
    # A program that never prints is missing code, or an empty one would be the shortest way to have no bug.
    has_bug = bool({RAISED, LOST, _TIMED_OUT} & set(verdicts)) or set(verdicts) == {_SILENT}
    return TestOutcome(pass_rate=verdicts.count(PASSED) / len(suite.tests), has_bug=has_bug)


def same_output(printed: str, expected: str) -> bool:
    """Compare outputs word by word. An expected decimal fraction matches any number within 1e-6 of it."""
    wanted = expected.split()
    words = printed.split(maxsplit=len(wanted))
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(word: str, wanted: str) -> bool:
    if word == wanted or not _DECIMAL.fullmatch(wanted):
        return word == wanted
    try:
        return math.isclose(float(word), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False


def _collect_verdicts(pending: Verdicts) -> list[str]:
    """Run tests until all are done or `MAX_TIMEOUTS` have timed out."""
    verdicts = []
    with closing(pending):
        for verdict in pending:
            verdicts.append(verdict)
            if verdict == _TIMED_OUT and verdicts.count(_TIMED_OUT) == MAX_TIMEOUTS:
                break
    return verdicts


def _run_program(code: str, suite: StdioSuite, sandbox: Sandbox, seconds: float) -> Verdicts:
    for given, expected in suite.tests:
        result = sandbox.run(code, given, seconds=seconds)
        if result.exit_code != 0:
            yield _TIMED_OUT if result.exit_code is None else RAISED
            if _FAILED_TO_COMPILE.search(result.stderr):
                return
        elif same_output(result.stdout, expected):
            yield PASSED
        else:
            yield WRONG if result.stdout.strip() else _SILENT


def _run_function(code: str, suite: FunctionSuite, sandbox: Sandbox, seconds: float) -> Verdicts:
    """Yield each test's verdict. After a test hangs or kills the solution's process, the rest get a new one."""
    remaining = suite.tests
    while remaining:
        with _start_tests(code, replace(suite, tests=remaining), sandbox) as reader:
            if reader.next_line(_SETUP_SECONDS) != READY:
                raise RunError("the problem's tests did not finish their setup")
            if (loaded := reader.next_line(seconds)) != LOADED:
                yield loaded
                return
            verdict = None
            while remaining and verdict not in (LOST, _TIMED_OUT):
                verdict, remaining = reader.next_line(seconds), remaining[1:]
                yield verdict


class _VerdictReader:
    """Reads the lines that `harness.judge` prints."""

    def __init__(self, output: socket.socket, errors: IO[bytes]) -> None:
        self._output = output
        self._errors = errors
        self._unread = b""

    def next_line(self, seconds: float) -> str:
        self._output.settimeout(seconds)
        while b"\n" not in self._unread:
            try:
                received = self._output.recv(4096)
            except TimeoutError:
                return _TIMED_OUT
            if not received:
                self._errors.seek(0)
                cause = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise RunError(f"the problem's tests cannot run: {cause}")
            self._unread += received
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode()


@contextmanager
def _start_tests(code: str, suite: FunctionSuite, sandbox: Sandbox) -> Iterator[_VerdictReader]:
    """Start the tests and the solution in a sandbox each, joined by a socket."""
    judge = f"{_HARNESS}\njudge{suite.name, suite.starter, suite.setup, suite.tests!r}"
    solution = f"{_HARNESS}\nserve{suite.name, suite.starter, code, suite.fixtures!r}"
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile())
        ours, judge_output = map(stack.enter_context, socket.socketpair())
        judge_end, solution_end = map(stack.enter_context, socket.socketpair())
        with judge_output, judge_end, solution_end:  # our copies must close, or no end would see the other exit
            stack.enter_context(sandbox.start(judge, stdin=judge_end, stdout=judge_output, stderr=errors))
            stack.enter_context(sandbox.start(solution, stdin=solution_end))
        yield _VerdictReader(ours, errors)
