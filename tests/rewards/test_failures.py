import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from rewards.grading import column, grade, grader_of, responses

from covey.envs.base import Environment
from covey.envs.tools import Tool, ToolEnv
from covey.errors import RunError
from covey.rewards.config import RewardConfig
from covey.rewards.failures import FailureLog, Watchdog
from covey.rewards.grader import Grader
from covey.rewards.results import Fault
from covey.rollout.client import ExpertBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EnvFactory, run_episodes
from covey.types import Problem, Step

PROBLEM = Problem(id="p", prompt="?")


def each_int(solution_str):
    return int(solution_str)


def all_ints(completions):
    return [int(text) for text in completions]


def test_a_batch_function_that_hangs_is_named_before_it_returns(monkeypatch):
    monkeypatch.setattr("covey.rewards.failures.WARN_AFTER_SECONDS", 0.01)
    said, warned = [], threading.Event()

    def judge(completions):
        return [float(warned.wait(30)) for _ in completions]

    reward = RewardConfig.read({"name": judge, "in_process": True})
    with Grader({"": [reward]}, warn=lambda text: (said.append(text), warned.set())) as grader:
        assert column(grader.grade(responses("x")), "judge") == [1]
    [text] = said
    assert "no result from reward 'judge'" in text


def test_a_reward_that_always_hangs_is_named_at_once_and_stops_the_batch(tmp_path):
    log = tmp_path / "calls"

    def judge(solution_str):
        with log.open("a") as file:
            file.write(".")
        time.sleep(1000)

    said = []
    reward = RewardConfig.read({"name": judge, "timeout": 0.2})
    grader = Grader({"": [reward]}, workers=1, warn=lambda text: said.append((text, log.read_text())))
    with grader, pytest.raises(RunError, match=r"'judge' has never worked.*first 12 .*within 0\.2 s"):
        grader.grade(responses(*"x" * 100))
    [(text, calls)] = said
    assert "'judge' has failed on 3 responses in a row" in text
    assert len(calls) <= 3
    assert len(log.read_text()) <= 12


@pytest.mark.parametrize("function", [each_int, all_ints])
def test_a_reward_that_always_raises_stops_the_first_batch(function):
    with pytest.raises(RunError, match=r"(?s)never worked.*first 200 .*Traceback.*invalid literal"):
        grade({"name": function, "in_process": True}, *"x" * 1000)


def test_later_on_the_batch_is_finished_so_that_a_checkpoint_can_be_saved():
    with grader_of({"name": each_int, "in_process": True}) as grader:
        for step in range(3):
            grader.grade(responses(*"x" * 150), step=step)
        with pytest.raises(RunError, match="every response in each of the last 3 batches"):
            grader.raise_if_broken()


@pytest.mark.parametrize("function", [each_int, all_ints])
def test_a_reward_that_raises_on_nine_answers_in_ten_is_not_broken(function):
    texts = ("x" * 72 + "7" * 8) * 5
    with grader_of({"name": function, "in_process": True, "label": "r"}) as grader:
        found = []
        for start in range(0, len(texts), 8):
            found += column(grader.grade(responses(*texts[start : start + 8])), "r")
            grader.raise_if_broken()
        grader.raise_if_broken(last=True)
    assert found == [7 if text == "7" else None for text in texts]


def test_one_hard_problem_does_not_stop_a_command():
    hard, easy = responses("x", "1")
    with grader_of({"name": each_int, "in_process": True}) as grader:
        assert column(grader.grade([hard] * 300 + [easy]), "each_int") == [None] * 300 + [1]


def test_a_short_run_whose_reward_never_worked_ends_in_an_error():
    with grader_of({"name": each_int, "in_process": True}) as grader:
        grader.grade(responses("x"))
        grader.raise_if_broken()
        with pytest.raises(RunError, match="every response of every step"):
            grader.raise_if_broken(last=True)


def test_a_reward_that_mostly_times_out_is_broken():
    log, late = FailureLog(), {"r": Fault("timeout", "gave no result")}
    for _ in range(3):
        log.raise_if_broken()
        log.record(responses(*"abc"), [late, {"r": 1.0}, late])
    with pytest.raises(RunError, match="most responses"):
        log.raise_if_broken()


def test_one_bad_answer_does_not_cost_its_batch_the_reward():
    def share(completions, log_extra):
        numbers = all_ints(completions)
        log_extra("number", numbers)
        return [number / sum(numbers) for number in numbers]

    grades = grade(share, "x", "1", "y", "3")
    assert column(grades, "share") == [None, 0.25, None, 0.75]
    assert grades.notes == [{}, {"number": 1}, {}, {"number": 3}]
    assert [(failure.problem_id, failure.summary[-3:]) for failure in grades.failures] == [
        ("p:0", "'x'"),
        ("p:2", "'y'"),
    ]


def call_tool(function, *numbers):
    """What the user is told when the tool is called with each number, in an episode's thread."""
    said = []
    episode = ToolEnv(PROBLEM, 0, [Tool(function)], watchdog=Watchdog(said.append))
    with ThreadPoolExecutor(1) as thread:
        for n in numbers:
            episode.message = {"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {"n": n}}}]}
            thread.submit(episode.step, "").result()
    return said


def test_a_tool_that_sets_an_alarm_is_reported_with_what_to_do():
    def f(n: int):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)

    [said] = call_tool(f, 1, 2, 3)
    assert all(part in said for part in ("tool 'f'", "main thread", "Remove", "rollout.environment_timeout"))


def test_a_tool_that_has_worked_is_reported_only_if_it_keeps_failing():
    def f(n: int):
        return 1 / n

    assert call_tool(f, *[1, 0, 0, 0] * 20) == []
    [said] = call_tool(f, 1, *[0] * 30)
    assert "20 calls in a row" in said
    assert "ZeroDivisionError" in said


def play(environment, episodes, said):
    world = replace(EnvFactory(make=environment), watchdog=Watchdog(said.append))
    config = RolloutConfig(environment_timeout=0.2)
    return run_episodes([(PROBLEM, seed) for seed in range(episodes)], {"": world}, ExpertBackend(), config, 6, None)


def test_an_environment_that_always_hangs_stops_the_batch():
    made, said = [], []

    class Stuck(Environment):
        def reset(self):
            made.append(self)
            time.sleep(5)

    with pytest.raises(RunError, match=r"the environment has never worked.*environment_timeout"):
        play(Stuck, 100, said)
    assert len(made) <= 18
    assert "3 responses in a row" in said[0]


def test_an_environment_that_sometimes_works_plays_on():
    class Picky(Environment):
        instant = True

        def expert(self):
            return "go"

        def step(self, reply):
            assert self.random.random() < 0.1
            return Step(done=True)

    assert {each.ending for each in play(Picky, 500, [])} == {"done", "failed"}


def test_a_failure_shows_no_part_of_a_key():
    def judge(solution_str, api_key):
        raise ValueError("." * 270 + api_key)  # the summary is cut off inside the key

    [failure] = grade({"name": judge, "kwargs": {"api_key": "Zq81-" * 8}}, "a").failures
    assert "Zq81" not in failure.detail
    assert "<redacted>" in failure.summary
