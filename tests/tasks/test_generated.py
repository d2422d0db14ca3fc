import json
import re
from fractions import Fraction
from itertools import combinations

import pytest

from covey.tasks.builtin.arithmetic import Arithmetic
from covey.tasks.builtin.countdown import Countdown

SPLITS = ("train", "validation", "test")


def numbers_in(text):
    return tuple(sorted(map(int, re.findall(r"\d+", text))))


def by_python(expression):
    return eval(re.sub(r"\d+", r"Fraction(\g<0>)", expression), {"Fraction": Fraction})


def assert_disjoint(splits):
    assert all(splits)
    assert not any(one & other for one, other in combinations(splits, 2))


def test_the_default_is_every_two_digit_sum():
    prompts = [row["prompt"] for split in SPLITS for row in Arithmetic().rows(split)]
    assert sorted(prompts) == [f"What is {a} + {b}?" for a in range(10, 100) for b in range(10, 100)]
    assert len(Arithmetic().rows("test")) >= 500


@pytest.mark.parametrize(
    "settings", [{}, {"digits": 1, "operators": ["+", "-", "*", "/"]}, {"digits": 5, "operators": "/"}]
)
def test_arithmetic_is_right_and_splits_share_no_operands(settings):
    splits = [Arithmetic(**settings).rows(split) for split in SPLITS]
    assert all(by_python(row["prompt"][8:-1]) == int(row["answer"]) for row in splits[2])
    assert_disjoint([{(row["prompt"].split()[3], numbers_in(row["prompt"])) for row in rows} for rows in splits])


@pytest.mark.parametrize(
    ("settings", "counts"),
    [({}, {3, 4}), ({"numbers": 4}, {4}), ({"numbers": [2, 3], "max_number": 5, "operators": "+"}, {2, 3})],
)
def test_countdown_is_solvable_and_splits_share_no_numbers(settings, counts):
    task = Countdown(**settings)
    splits = [task.rows(split) for split in SPLITS]
    for row in (row for rows in splits for row in rows):
        expression = row["solution"].removeprefix("<answer>").removesuffix("</answer>")
        assert by_python(expression) == row["target"] <= 100
        assert numbers_in(expression) == tuple(sorted(row["nums"]))
    assert {len(row["nums"]) for row in splits[0]} == counts
    assert_disjoint([{tuple(sorted(row["nums"])) for row in rows} for rows in splits])


def test_countdown_tests_on_the_same_512_whatever_the_training_size():
    assert len(Countdown().rows("test")) == 512
    assert Countdown().rows("test") == Countdown(train_size=10).rows("test")


def test_countdown_reads_a_published_file(shared_data):
    lines = (shared_data / "countdown/countdown_cd3_test.jsonl").read_text().splitlines()
    first, *_ = [Countdown().convert(json.loads(line)) for line in lines]
    assert (first["nums"], first["target"]) == ([30, 100, 93], 23)
    assert "[30, 100, 93]" in first["prompt"]
