"""The `pass-rate` and `bug` rewards, which share one sandboxed run of a response's code."""

import functools
import re
from typing import Annotated

from pydantic import Field

from covey.errors import InputError
from covey.rewards.base import Reward
from covey.rewards.code.execution import TestOutcome, grade
from covey.rewards.code.suites import StdioSuite, Suite, read_suite
from covey.rewards.markup import question_of
from covey.types import Problem, Response
from covey.utils.sandbox import Sandbox, SandboxError

_SPARE_SECONDS = 30.0
_START_SECONDS = 1.0
_LABEL = re.compile(r"^(?:sample |example )?(?:input|output) ?[0-9]* ?: ?", re.IGNORECASE)

_grade_once = functools.lru_cache(maxsize=2)(grade)


class _CodeReward(Reward):
    seconds_per_test: Annotated[float, Field(gt=0, le=3600)] = 10.0
    """The wall-clock time limit per test."""
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024
    """The limit on the program's address space, in MB."""
    unsafe: bool = False
    """Run the model's code without a sandbox. It can then use your files and network, and cheat on the tests."""

    def time_limit(self, problem: Problem) -> float:
        try:
            tests = len(read_suite(problem.answer).tests)
        except InputError:
            tests = 0
        # A test may have to wait for the solution to load again.
        return _SPARE_SECONDS + tests * 2 * (self.seconds_per_test + _START_SECONDS)

    def check(self) -> None:
        try:
            self._sandbox().check()
        except SandboxError as error:
            if self.unsafe:
                raise InputError(str(error)) from None
            raise InputError(
                f"code rewards need a sandbox, and {error}. Install bubblewrap 0.8 or later "
                "(`sudo apt install bubblewrap` or `sudo dnf install bubblewrap`) and allow user namespaces. "
                "To run the model's code with no protection instead, set `unsafe = true` on each code reward"
            ) from None

    def validate_problem(self, problem: Problem) -> str | None:
        try:
            _suite_of(problem)
        except InputError as error:
            return str(error)
        return None

    def _sandbox(self) -> Sandbox:
        return Sandbox(memory_mb=self.memory_mb, unsafe=self.unsafe)

    def _outcome(self, response: Response) -> TestOutcome | None:
        try:
            suite = _suite_of(response.problem)
        except InputError:
            return None
        return _grade_once(response.text, suite, self._sandbox(), self.seconds_per_test)


class PassRate(_CodeReward):
    """The fraction of the problem's tests that the response's Python code passes."""

    def score(self, response: Response) -> float | None:
        outcome = self._outcome(response)
        return None if outcome is None else outcome.pass_rate


class Bug(_CodeReward):
    """1 if the response's Python code compiles and runs without an error, even if its answers are wrong, else 0.

    Missing code and running out of time are bugs.
    """

    def score(self, response: Response) -> float | None:
        outcome = self._outcome(response)
        return None if outcome is None else float(not outcome.has_bug)


def _suite_of(problem: Problem) -> Suite:
    """Read a problem's tests. Raise `InputError` if they are unreadable or the prompt gives them all away."""
    suite = read_suite(problem.answer)
    if isinstance(suite, StdioSuite):
        shown = _whole_lines(question_of(problem))
        if all(_whole_lines(text) in shown for test in suite.tests for text in test):
            raise InputError("the prompt shows the input and output of every test, so copying them would pass")
    return suite


def _whole_lines(text: str) -> str:
    """Normalise text so that a substring test matches only whole lines, and not a 1 within a sentence."""
    lines = (_LABEL.sub("", " ".join(line.split())) for line in text.splitlines())
    return "\n" + "".join(f"{line}\n" for line in lines if line)
