import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.rewards.tool_calls import ToolCorrectness, ToolFormat, ToolMatch, optimal_total
from covey.types import Problem, Response


def call(name, **parameters):
    return json.dumps({"name": name, "parameters": parameters}, ensure_ascii=False)


def block(*lines):
    return "\n".join(["<tool_call>", *lines, "</tool_call>"])


def output(*lines):
    return "<think> hm </think>\n" + block(*lines)


def score(reward, text, reference):
    return reward.score(Response(problem=Problem(id="p", prompt="", answer=reference), text=text))


RIGHT = call("f", a=1)
REFERENCE = output(RIGHT)
REPLY = "<think> hm </think>\n<response> Hello. </response>"


def test_worked_example_with_a_wrong_value_and_a_spare_call():
    reference = output(call("f", city="Paris", unit="C"))
    text = output(call("f", city="Paris", unit="F", days=3), call("g"))
    assert score(ToolCorrectness(), text, reference) == pytest.approx(0.25, abs=2e-6)


def test_worked_example_where_greedy_pairing_loses():
    reference = output(call("f", a=1, b=1), call("f", a=1, b=2))
    text = output(call("f", a=1, b=2), call("f", a=3, b=1))
    assert score(ToolCorrectness(), text, reference) == pytest.approx(2.142857, abs=2e-6)
    assert score(ToolCorrectness(pairing="greedy"), text, reference) == pytest.approx(0.428571, abs=2e-6)


def test_a_repeated_call_costs():
    assert score(ToolCorrectness(), output(RIGHT, RIGHT), REFERENCE) == pytest.approx(6 * (1 / 2 + 2) / 3 - 3)
    assert score(ToolMatch(), output(RIGHT, RIGHT), REFERENCE) == 0
    assert score(ToolMatch(), output(RIGHT, RIGHT), output(RIGHT, call("g"))) == 0


@pytest.mark.parametrize(
    ("expected", "value", "equal"),
    [
        (1, 1.0, True),
        (1, True, False),
        (False, 0, False),
        (1, "1", False),
        ([{"k": 1}], [{"k": True}], False),
        ([1, 2], [2, 1], False),
        ({"x": 1, "y": None}, {"y": None, "x": 1}, True),
        ("a\u2028b", "a\u2028b", True),
    ],
)
def test_values_are_compared_as_json(expected, value, equal):
    reference, text = output(call("f", a=expected)), output(call("f", a=value))
    assert score(ToolCorrectness(), text, reference) == (3 if equal else 1)
    assert score(ToolMatch(), text, reference) == equal


UNREADABLE = {
    "no block": RIGHT,
    "empty block": output(),
    "unclosed": REFERENCE.removesuffix("</tool_call>"),
    "only in the reasoning": f"<think> {block(RIGHT)} </think>",
    "one bad line": output(RIGHT, "oops"),
    "a list": output(f"[{RIGHT}]"),
    "no parameters": output('{"name": "f"}'),
    "name is a list": output('{"name": ["f"], "parameters": {}}'),
    "NaN": output(call("f", a=float("nan"))),
    "overflow": output('{"name": "f", "parameters": {"a": 1e999}}'),
    "long integer": output('{"name": "f", "parameters": {"a": ' + "9" * 5000 + "}}"),
    "repeated key": output('{"name": "f", "parameters": {"a": 2, "a": 1}}'),
    "past the depth limit": output('{"name": "f", "parameters": {"a": ' + "[" * 31 + "]" * 31 + "}}"),
    "past Python's depth limit": output("[" * 40_000 + "]" * 40_000),
    "a megabyte of braces": output("{" * 1_000_000),
    "a megabyte of tags": "<think><tool_call>\n" * 50_000,
    "thousands of calls": output(*(call("f", a=a) for a in range(3000))),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_unreadable_calls_get_the_lowest_score(case):
    assert score(ToolCorrectness(), UNREADABLE[case], REFERENCE) == -3
    assert score(ToolMatch(), UNREADABLE[case], REFERENCE) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_block_is_not_a_free_guess(order):
    text = "<think> hm </think>\n" + "\n".join([block(RIGHT), block(call("f", a=2))][::order])
    assert [score(reward, text, REFERENCE) for reward in (ToolCorrectness(), ToolFormat(), ToolMatch())] == [2, 0, 0]


def test_correctness_does_not_depend_on_format():
    for text in (f"Sure: <tool_call>{RIGHT}</tool_call>", f"<think>{block(call('g'))}</think>{block(RIGHT)}"):
        assert (score(ToolCorrectness(), text, REFERENCE), score(ToolFormat(), text, REFERENCE)) == (3, 0)


BOTH = REFERENCE + "\n<response> Done. </response>"


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        (f"\n{REFERENCE}\n", REFERENCE, 1),
        (output("not JSON"), REFERENCE, 1),
        (REPLY, REPLY, 1),
        (BOTH, BOTH, 1),
        (BOTH, REFERENCE, 0),
        (REFERENCE, BOTH, 0),
        (REFERENCE, REPLY, 0),
        (f"{REPLY}\n{block(RIGHT)}", BOTH, 0),
        (block(RIGHT), REFERENCE, 0),
        ("Well, " + REFERENCE, REFERENCE, 0),
        (REFERENCE + " Done.", REFERENCE, 0),
        (REFERENCE.replace("</think>\n", "</think>\n\n"), REFERENCE, 0),
        (REFERENCE.replace("<tool_call>\n", "<tool_call>"), REFERENCE, 0),
        (REFERENCE.replace("hm", "<think>"), REFERENCE, 0),
        (REFERENCE.replace("hm", "I need <tool_call>, not <response>."), REFERENCE, 1),
        (REFERENCE.replace("hm", block(RIGHT)), REFERENCE, 0),
        ("<response>" + REFERENCE, REFERENCE, 0),
    ],
)
def test_format(text, reference, expected):
    assert score(ToolFormat(), text, reference) == expected


@pytest.mark.parametrize(
    ("text", "right"),
    [(REPLY, 1), (REFERENCE, 0), (BOTH, 0), ("", 0), ("babble", 0), ("<response> </response>", 0), (REPLY[:-3], 0)],
)
def test_where_the_reference_has_no_call_only_the_match_tells_right_from_wrong(text, right):
    assert score(ToolCorrectness(), text, REPLY) == 0
    assert score(ToolMatch(), text, REPLY) == right


@pytest.mark.parametrize(("answer", "cause"), [(None, "reference output"), ("42", "reference"), (output("{"), "JSON")])
def test_a_bad_reference_is_reported(answer, cause):
    assert cause in ToolCorrectness().validate_problem(Problem(id="p", prompt="", answer=answer))
    assert [score(reward(), REPLY, answer) for reward in (ToolCorrectness, ToolFormat, ToolMatch)] == [None] * 3


CALLS = st.lists(
    st.builds(
        lambda name, parameters: call(name, **dict(sorted(parameters.items()))),
        st.sampled_from("fg"),
        st.dictionaries(st.sampled_from("ab"), st.integers(0, 1)),
    ),
    min_size=1,
    max_size=4,
)


@given(CALLS, CALLS)
def test_only_the_reference_in_some_order_gets_the_top_score(expected, made):
    reference, text = output(*expected), output(*made)
    optimal = score(ToolCorrectness(), text, reference)
    assert -3 <= score(ToolCorrectness(pairing="greedy"), text, reference) <= optimal + 1e-12
    assert (optimal >= 3) == (sorted(expected) == sorted(made)) == score(ToolMatch(), text, reference)
    assert score(ToolCorrectness(), output(*reversed(expected)), reference) == 3


@given(st.lists(st.lists(st.integers(0, 5), min_size=4, max_size=4), min_size=1, max_size=4))
def test_optimal_pairing_equals_the_best_of_all_pairings(scores):
    totals = (sum(map(list.__getitem__, scores, order)) for order in itertools.permutations(range(4), len(scores)))
    assert optimal_total(scores) == max(totals)
