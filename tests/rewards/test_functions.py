"""TRL's and verl's calling conventions. Most run in process: test_workers.py covers the way to a worker."""

import asyncio
import functools
import json
import sys

import numpy as np
import pytest
from rewards.grading import column, grade, grader_of, responses

from covey.errors import InputError


def here(function, **settings):
    return {"name": function, "label": "r", "in_process": True, **settings}


def test_trl_gets_the_whole_batch_by_keyword():
    calls = []

    def reward(**arguments):
        calls.append(arguments)
        return [0, 1]

    chat = [{"role": "user", "content": "Q"}]
    batch = responses("a", columns={"prompt": "raw", "level": 1}, answer="7") + responses("bc", prompt=chat)
    with grader_of(here(reward)) as grader:
        grader.grade(batch, step=3, max_steps=10)
    (call,) = calls
    state = call.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 10)
    assert callable(call.pop("log_extra")) and callable(call.pop("log_metric"))
    assert call == {
        "prompts": ["Q", chat],
        "completions": ["a", [{"role": "assistant", "content": "bc"}]],
        "completion_ids": [[97], [98, 99]],
        "level": [1, None],
        "answer": ["7", None],
    }


def test_a_function_cannot_change_the_prompt_that_is_trained_on():
    def reward(prompts, completions):
        prompts[0].extend(completions[0])
        prompts[0][0]["content"] = "changed"
        return [1]

    chat = [{"role": "user", "content": "Q"}]
    assert column(grade(here(reward), "a", prompt=chat), "r") == [1]
    assert chat == [{"role": "user", "content": "Q"}]


def test_a_column_that_this_batch_lacks_is_still_passed():
    with grader_of(here(lambda completions, hint: [float(h is None) for h in hint])) as grader:
        grader.check_problems(r.problem for r in responses("a", columns={"hint": "x"}) + responses("b"))
        assert column(grader.grade(responses("b")), "r") == [1]


def test_what_a_function_logs_is_safe_as_json():
    def reward(completions, log_extra, log_metric):
        log_extra("seen", [np.float32("nan"), {"pair": (np.int64(1), range(2))}])
        log_metric("m", 1)
        log_metric("m", np.float32(2))
        log_metric("undefined", float("nan"))
        return [0, 0]

    grades = grade(reward, "a", "b")
    assert json.dumps(grades.notes) == '[{"seen": null}, {"seen": {"pair": [1, "range(0, 2)"]}}]'
    assert grades.metrics == {"m": 1.5}


class Tensor:
    def __init__(self, value):
        self.tolist = lambda: value


@pytest.mark.parametrize(
    "result",
    [[1, 0], (True, False), np.array([1, 0]), [np.True_, np.float32(0)], Tensor([1, 0]), [Tensor(1), Tensor(0)]],
)
def test_any_kind_of_number_is_a_reward(result):
    values = column(grade(here(lambda completions: result), "a", "b"), "r")
    assert values == [1, 0]
    assert {type(value) for value in values} == {float}


@pytest.mark.parametrize(
    ("result", "values", "kinds"),
    [
        ([1, None], [1, None], []),
        ([1, float("nan")], [1, None], ["not-finite"]),
        ([1, float("-inf")], [1, None], ["not-finite"]),
        ([1, 10**400], [1, None], ["not-finite"]),
        ([1, "1.0"], [1, None], ["wrong-type"]),
        ([1, [1]], [1, None], ["wrong-type"]),
        ([1], [None, None], ["wrong-length"] * 2),
        ([1, 1, 1], [None, None], ["wrong-length"] * 2),
        (1.0, [None, None], ["wrong-type"] * 2),
        (None, [None, None], ["wrong-type"] * 2),
        ("11", [None, None], ["wrong-type"] * 2),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_result_is_missing_and_reported(result, values, kinds):
    grades = grade(here(lambda completions: result), "a", "b")
    assert column(grades, "r") == values
    assert [failure.kind for failure in grades.failures] == kinds


def test_a_failure_is_one_line_with_its_traceback_beside_it():
    def compute_score(solution_str):
        if solution_str == "exit":
            sys.exit(0)
        raise ValueError("two\nlines")

    first, second = grade(here(compute_score), "a", "exit").failures
    assert str(first) == "reward 'r' failed on p:0 (error): raised ValueError: two lines"
    assert "in compute_score" in first.detail
    assert "SystemExit" in str(second)


VERL_ROW = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "72"}, "extra_info": {"index": 4}}


def test_verl_gets_one_sample_a_call():
    calls = []

    def score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return bonus

    chat = [{"role": "user", "content": "Q"}]
    with grader_of(here(score, kwargs={"bonus": 2})) as grader:
        grades = grader.grade(responses("a", prompt=chat, columns=VERL_ROW) + responses("b", answer=5))
    added = {"num_turns": 2, "rollout_reward_scores": {}}
    assert calls == [("openai/gsm8k", "a", "72", {"index": 4, **added}), ("", "b", 5, added)]
    assert column(grades, "r") == [2, 2]
    assert VERL_ROW["extra_info"] == {"index": 4}


def test_verl_batch_form():
    async def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        pairs = zip(solution_strs, ground_truths, strict=True)
        return [
            {"score": len(data_sources) * (text == truth), "pred": text, "acc": text == truth} for text, truth in pairs
        ]

    grades = grade(compute_score, "72", "71", columns=VERL_ROW)
    assert grades.rewards == [{"compute_score": 2}, {"compute_score": 0}]
    assert grades.notes == [{"pred": "72", "acc": True}, {"pred": "71", "acc": False}]
    assert grades.metrics == {"acc": 0.5}


def test_keys_of_a_dict_become_rewards():
    def compute_score(**sample):
        return {"score": 3, "acc": 1, "style": 2} if sample["solution_str"] == "a" else {"acc": 0}

    with grader_of(here(compute_score, keys=["acc", "style"], weight=0.5)) as grader:
        grades = grader.grade(responses("a", "b"))
    assert grader.weights("") == {"acc": 0.5, "style": 0.5}
    assert grades.rewards == [{"acc": 1, "style": 2}, {"acc": 0, "style": None}]
    assert grades.notes == [{"score": 3}, {}]
    assert [(f.reward, f.problem_id, f.kind) for f in grades.failures] == [("style", "p:1", "wrong-type")]


@pytest.mark.parametrize("in_process", [False, True])
def test_async_functions_keep_one_loop_even_in_a_notebook(in_process):
    loops = set()

    async def reward(completions):
        await asyncio.sleep(0)
        loops.add(asyncio.get_running_loop())
        return [len(loops)]

    async def cell():
        with grader_of({"name": reward, "in_process": in_process}) as grader:
            return [grader.grade(responses("a")).rewards for _ in range(2)]

    assert asyncio.run(cell()) == [[{"reward": 1}]] * 2


def test_partials_and_objects_reach_a_worker():
    class Scaled:
        def __call__(self, completions, scale=1):
            return [scale * len(completion) for completion in completions]

    with grader_of(Scaled(), {"name": functools.partial(Scaled(), scale=3), "label": "tripled"}) as grader:
        assert grader.grade(responses("ab")).rewards == [{"Scaled": 2, "tripled": 6}]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (here(lambda response, gold: 1), r"takes \(response, gold\), but Covey passes arguments by keyword"),
        (here(lambda completions, /: 1), "only by position"),
        (here(lambda solution_str, cutoff: 1), "requires 'cutoff'"),
        (here(lambda completions, scale=1: 1, kwargs={"scael": 2}), "did you mean 'scale'"),
        (here(lambda completions: 1, kwargs={"completions": 2}), "an argument that Covey passes"),
        (here(Tensor), "is a class"),
        (here("math:pi"), "not a Python function"),
    ],
)
def test_an_unusable_signature_is_refused_at_the_start(reward, message):
    with pytest.raises(InputError, match=f"reward 'r': .*{message}"):
        grader_of(reward).start()


@pytest.mark.parametrize(
    ("function", "nearest"),
    [(lambda completions, solutions: [], "solution"), (lambda completion, **kwargs: [], "completions")],
)
def test_a_required_column_that_no_row_has_is_refused(function, nearest):
    with grader_of(here(function)) as grader, pytest.raises(InputError, match=f"did you mean '{nearest}'"):
        grader.check_problems(response.problem for response in responses("a", columns={"solution": "1"}))
