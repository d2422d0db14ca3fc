import json

import pytest
from tasks.data_helpers import problems_of

from covey.rewards.math import MathReward
from covey.tasks.builtin import maths
from covey.types import Problem, Response


@pytest.mark.parametrize(
    ("task", "file", "first_answer"),
    [
        (maths.Gsm8k, "gsm8k/test.jsonl", "18"),
        (maths.Math, "math/math_train_3000.jsonl", "0"),
        (maths.Math500, "math/math500.jsonl", r"(3, \pi/2)"),
        (maths.Aime24, "math/aime24.jsonl", "204"),
        (maths.Aime25, "math/aime25.jsonl", "70"),
        (maths.Amc23, "math/amc23.jsonl", "27"),
        (maths.Minerva, "math/minerva_math.jsonl", "1.6"),
        (maths.OlympiadBench, "math/olympiadbench.jsonl", "2"),
    ],
)
def test_published_files_are_read_and_every_gold_is_readable(shared_data, task, file, first_answer):
    rows = [task().convert(json.loads(line)) for line in (shared_data / file).read_text().splitlines()]
    problems = [Problem(id=file, prompt=row["prompt"], answer=row["answer"]) for row in rows]
    assert all(problem.prompt.endswith(r"\boxed{}.") for problem in problems)
    assert [problem.answer for problem in problems if MathReward().validate_problem(problem)] == []
    assert MathReward().score(Response(problem=problems[0], text=rf"\boxed{{{first_answer}}}")) == 1


def test_a_prepared_conversation_is_left_alone():
    assert maths.DapoMath().convert({"prompt": [{"role": "user", "content": "1 + 1?"}], "solution": "2"}) == {
        "answer": "2"
    }


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"reward_model": {"ground_truth": "2"}, "solution": r"\boxed{3}"}, {}),
        ({"reward_model": {"ground_truth": "2"}, "answer": "3"}, {}),
        ({"answer": " ", "solution": r"So \boxed{2}."}, {}),
        ({"Final Answer": "2", "solution": "3"}, {}),
        ({"reward_model": {"ground_truth": "3"}, "gold": "2"}, {"answer_column": "gold"}),
        ({"ground_truth": "3", "gold": "2"}, {"answer_column": "gold"}),
    ],
)
def test_the_answer_comes_from_the_same_column_as_without_a_task(columns, settings):
    (problem,) = problems_of([{"problem": "1 + 1?", **columns}], name="math", **settings)
    assert problem.answer == "2"
