import operator
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.rewards.countdown import CountdownReward
from covey.rewards.expressions import evaluate
from covey.types import Problem, Response

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
trees = st.recursive(st.integers(0, 99), lambda tree: st.tuples(tree, st.sampled_from("+-*/"), tree), max_leaves=6)


def score(text, columns=None, answer=None, prompt="Reach 4."):
    problem = Problem(
        id="p", prompt=prompt, answer=answer, columns={"nums": [3, 5, 2], "target": 4} if columns is None else columns
    )
    return CountdownReward().score(Response(problem=problem, text=text))


def value(tree):
    return Fraction(tree) if isinstance(tree, int) else OPERATIONS[tree[1]](value(tree[0]), value(tree[2]))


def leaves(tree):
    return [tree] if isinstance(tree, int) else leaves(tree[0]) + leaves(tree[2])


def written(tree, needs=0):
    """With no more brackets than precedence and left-to-right order need."""
    if isinstance(tree, int):
        return str(tree)
    rank = "+-*/".index(tree[1]) // 2
    text = f"{written(tree[0], rank)} {tree[1]} {written(tree[2], rank + 1)}"
    return f"({text})" if rank < needs else text


@given(trees)
def test_only_the_exact_value_with_the_exact_numbers_is_right(tree):
    try:
        exact = value(tree)
    except ZeroDivisionError:
        exact = None
    assert evaluate(written(tree)) == exact
    text, target = f"<answer>{written(tree)}</answer>", round(exact or 0)
    assert score(text, {"nums": sorted(leaves(tree)), "target": target}) == (1 if exact == target else 0.1)
    assert score(text, {"nums": leaves(tree), "target": target + 1}) == 0.1
    assert score(text, {"nums": leaves(tree) + leaves(tree)[:1], "target": target}) == 0.1


@given(st.text("0123456789+-*/(). e_x"))
def test_any_text_is_wrong_without_the_numbers(text):
    assert score(f"<answer>({text})</answer>", {"nums": [1234567, 7654321], "target": 0}) == 0.1


@pytest.mark.parametrize("expression", ["(3 + 5) / 2", "5 - 3 + 2", " -3+5+2 ", "(5 + 3) ÷ 2"])
def test_right(expression):
    assert score(f"So <answer>{expression}</answer>.") == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Perhaps <answer>(3 + 5) / 2</answer>, or", 0),
        ("<think><answer>(3 + 5) / 2</answer></think>", 0),
        ("<think><answer>3 + 5</answer></think><answer>(3 + 5) / 2</answer>", 1),
        ("It was opened by the prompt.</think><answer>(3 + 5) / 2</answer>", 1),
        ("<answer>3 + 5</answer><think><answer>(3 + 5) / 2</answer>", 0.1),
    ],
)
def test_an_answer_inside_thinking_does_not_count(text, expected):
    assert score(text) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "3 + 5 / 2",
        "2 * 2",
        "4",
        "(3 + 5) / 2 = 4",
        "(5 - 3) ** 2",
        "(5 + 3) // 2",
        "(5 - 3) 2",
        "(3 + 5 / 2",
        "5 - 3 + 2 + 0",
        "9**9**9**9",
        "(" * 400 + "5-3+2" + ")" * 400,
        "(" * 1_000_000,
    ],
    ids=lambda expression: expression[:20],
)
def test_wrong(expression):
    assert score(f"<answer>{expression}</answer>") == 0.1


def test_fractions_on_the_way_are_exact():
    assert score("<answer>8 / (3 - 8 / 3)</answer>", {"nums": [3, 3, 8, 8], "target": 24}) == 1


def test_the_last_answer_on_one_line_counts():
    assert score("(3 + 5) / 2") == 0
    assert score("<answer>\n5 - 3 + 2\n</answer>") == 0
    assert score("<answer>5 - 3 + 2</answer> <answer>2</answer>") == 0.1
    assert score("<answer>2</answer> <answer>5 - 3 + 2</answer>") == 1


def test_copying_the_example_earns_nothing():
    assert score("<answer>1 + 2</answer>", prompt="For example <answer> 1 + 2 </answer>.") == 0


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"numbers": "[3, 5, 2]", "target": "4"}, None),
        ({"input": "3,5,2", "output": "4"}, None),
        ({"nums": [3.0, 5.0, 2.0]}, 4),
        ({}, {"numbers": [3, 5, 2], "target": 4}),
    ],
)
def test_forms_of_row(columns, answer):
    assert score("<answer>5 - 3 + 2</answer>", columns, answer) == 1


@pytest.mark.parametrize(
    "columns",
    [{}, {"nums": [1, 2]}, {"nums": 5, "target": 5}, {"nums": [1.5], "target": 1}, {"nums": [-1], "target": 1}],
)
def test_a_bad_row_is_reported_and_not_scored(columns):
    assert CountdownReward().validate_problem(Problem(id="p", prompt="?", columns=columns))
    assert score("<answer>1</answer>", columns) is None
