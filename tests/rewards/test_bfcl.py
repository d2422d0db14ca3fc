import pytest

from covey.chat_format.tool_calls import ToolCall, write_calls
from covey.rewards.bfcl import BfclReward
from covey.types import Problem, Response

INTEGER, FLOAT, STRING, DICT = ({"type": name} for name in ("integer", "float", "string", "dict"))


def array(items):
    return {"type": "array", "items": items}


def problem(properties, answers, required=()):
    schema = {"type": "dict", "properties": properties, "required": list(required)}
    columns = {"function": [{"name": "m.f", "parameters": schema}], "ground_truth": [{"m.f": a} for a in answers]}
    return Problem(id="p", prompt="", columns=columns)


def score(problem, *arguments, name="m.f"):
    return BfclReward().score(
        Response(problem=problem, text=write_calls("", [ToolCall(name, given) for given in arguments]))
    )


@pytest.mark.parametrize(
    ("schema", "options", "accepted", "rejected"),
    [
        (INTEGER, [1, 5], [1, 5], [2, 1.0, True, "1", None]),
        (FLOAT, [1.0], [1, 1.0], [True, 1.001, "1.0", 10**400]),
        ({"type": "boolean"}, [True], [True], [1, "true", False]),
        (STRING, ["April 1, 2024"], ["april 1 2024", "APRIL_1/2024"], ["April 2, 2024", "", ["April 1, 2024"]]),
        (STRING, ["it's"], ['it"s'], ["its"]),
        (array(STRING), [["New York", "LA"]], [["new york", "L.A."]], [["LA", "New York"], ["New York"], []]),
        (array(INTEGER), [[0, 1]], [[0, 1]], [[False, True], [0.0, 1.0]]),
        (array(FLOAT), [[1.0, 2.5]], [[1.0, 2.5]], [[1, 2.5]]),
        (array(INTEGER), [[1], ""], [[1], []], [[2], ""]),
        (array(FLOAT), ["data['x']"], ["data['x']"], ["DATA['x']", [1.0]]),
        (
            DICT,
            [{"city": ["Rome", "Roma"], "zip": ["", 100]}],
            [{"city": "roma"}, {"city": "Rome", "zip": 100}],
            [{}, {"city": "Rome", "zip": 1}, {"city": "Rome", "more": 1}, {"city": ["Rome", "Roma"]}],
        ),
        (DICT, [{"a": [{"b": [1, 2]}]}], [{"a": {"b": 2}}], [{"a": {"b": 3}}, {"a": {}}]),
        (array(DICT), [[{"k": [1]}, {"k": [2]}]], [[{"k": 1}, {"k": 2}]], [[{"k": 2}, {"k": 1}], [{"k": 1}], [1, 2]]),
    ],
)
def test_values(schema, options, accepted, rejected):
    asked = problem({"x": schema}, [{"x": options}])
    assert BfclReward().validate_problem(asked) is None
    assert [value for value in accepted + rejected if score(asked, {"x": value})] == accepted
    assert not any(score(asked, {"x": value}) for value in rejected)


def test_which_parameters_may_be_left_out_or_added():
    accepted = {"required": [1, ""], "needed": [2], "optional": ["", 3]}
    asked = problem(dict.fromkeys([*accepted, "unasked"], INTEGER), [accepted], required=["required"])
    least = {"required": 1, "needed": 2}
    assert score(asked, least) == score(asked, least | {"optional": 3}) == 1
    for wrong in ({"required": 1}, {"needed": 2}, least | {"optional": 4}, least | {"unasked": 1}, least | {"z": 1}):
        assert score(asked, wrong) == 0
    assert score(asked, least, name="m_f") == 0


def test_calls_pair_off_one_to_one_in_any_order():
    asked = problem({"x": INTEGER}, [{"x": [1, 2]}, {"x": [1]}])
    one, two = {"x": 1}, {"x": 2}
    assert score(asked, one, two) == score(asked, two, one) == 1
    assert score(asked, two, two) == score(asked, one) == score(asked, one, two, two) == score(asked) == 0


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (Problem(id="p", prompt=""), "'function'"),
        (problem({"x": {"type": "HashMap"}}, [{"x": [1]}]), "'function'"),
        (problem({"x": INTEGER}, []), "'ground_truth'"),
        (problem({"x": INTEGER}, [{"x": 1}]), "'ground_truth'"),
    ],
)
def test_rows_that_cannot_be_graded_are_reported(asked, cause):
    assert cause in BfclReward().validate_problem(asked)
    assert BfclReward().score(Response(problem=asked, text="")) is None
