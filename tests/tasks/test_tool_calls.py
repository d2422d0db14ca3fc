import json
import re

import pytest

from covey.chat_format.tool_calls import ToolCall, read_calls, write_calls
from covey.errors import InputError
from covey.tasks.config import TaskConfig
from covey.tasks.loading import load_data
from covey.types import Response

TOP = {"tool-correctness": 3, "tool-format": 1, "tool-match": 1}


def load(**table):
    return load_data(TaskConfig.read(table, "task"), seed=0, rewards=None, need_train="test" not in table)


def grader(data):
    rewards = {config.label: config.built_in() for config in data.rewards["test"]}

    def grade(problem, text):
        assert not any(reward.validate_problem(problem) for reward in rewards.values())
        return {name: reward.score(Response(problem=problem, text=text)) for name, reward in rewards.items()}

    return grade


@pytest.mark.parametrize(("file", "rows"), [("test.parquet", 80), ("rlla_sft.json", 400)])
def test_every_toolrl_reference_gets_the_top_score_and_an_echo_does_not(shared_data, file, rows):
    data = load(name="toolrl", test=str(shared_data / "toolrl" / file))
    grade = grader(data)
    assert len(data.tests["test"]) == rows
    assert data.success["test"].reward == "tool-match"
    for problem in data.tests["test"]:
        assert [message["role"] for message in problem.prompt] == ["system", "user"]
        assert grade(problem, problem.answer) == TOP | {"tool-correctness": 3 * ("<tool_call>" in problem.answer)}
        echo = grade(problem, "\n".join(message["content"] for message in problem.prompt))
        assert max(echo.values()) == 0


def test_a_toolrl_row_without_its_output_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"instruction": "a", "input": "b"}\n')
    with pytest.raises(InputError, match=r"rows.jsonl:1: .*'output'"):
        load(name="toolrl", test=str(tmp_path / "rows.jsonl"))


def test_generated_requests_are_disjoint_and_hold_what_their_calls_need():
    data = load(name="tool-calls")
    grade = grader(data)
    problems = [*data.training["train"], *data.validation, *data.tests["test"]]
    assert len({problem.prompt[-1]["content"] for problem in problems}) == len(problems) > 1500
    for problem in problems[::10]:
        (call,) = read_calls(problem.answer)
        assert set(map(str, call.parameters.values())) <= set(re.findall(r"\w+", problem.prompt[-1]["content"]))
        assert f"{call.name}({', '.join(call.parameters)})" in problem.prompt[0]["content"]
        assert grade(problem, problem.answer) == TOP
    examples = {message["content"] for message in problems[0].prompt if message["role"] == "assistant"}
    assert examples and not examples & {problem.answer for problem in problems}


def mutations(calls):
    first, *others = calls
    yield others
    yield [*calls, first]
    yield [ToolCall(first.name + "x", first.parameters), *others]
    yield [ToolCall(first.name, first.parameters | {"unheard_of": 1}), *others]
    for key in first.parameters:
        yield [ToolCall(first.name, first.parameters | {key: "something else"}), *others]
        yield [ToolCall(first.name, {k: value for k, value in first.parameters.items() if k != key}), *others]


@pytest.mark.parametrize(
    ("name", "rows"), [("simple_python", 400), ("multiple", 200), ("parallel", 200), ("parallel_multiple", 200)]
)
def test_every_bfcl_reference_scores_one_and_every_mutation_zero(shared_data, name, rows):
    data = load(name="bfcl", test=str(shared_data / f"bfcl/BFCL_v4_{name}.json"))
    grade = grader(data)
    assert len(data.tests["test"]) == rows
    for problem in data.tests["test"]:
        calls = read_calls(problem.answer)
        assert grade(problem, problem.answer) == {"bfcl": 1, "tool-format": 1}, problem.id
        assert grade(problem, write_calls("", calls[::-1]))["bfcl"] == 1, problem.id
        assert not any(grade(problem, write_calls("", wrong))["bfcl"] for wrong in mutations(calls)), problem.id


@pytest.fixture
def bfcl_files(tmp_path):
    schema = {"type": "dict", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    function = {"name": "roll", "description": "Roll dice.", "parameters": schema}
    questions = [
        {"id": f"q{n}", "question": [[{"role": "user", "content": f"Roll {n}."}]], "function": [function]}
        for n in (7, 8)
    ]
    answers = [{"id": f"q{n}", "ground_truth": [{"roll": {"n": [n]}}]} for n in (8, 7)]
    paths = tmp_path / "set.json", tmp_path / "possible_answer/set.json"
    paths[1].parent.mkdir()
    for path, rows in zip(paths, (questions, answers), strict=True):
        path.write_text("\n".join(map(json.dumps, rows)))
    return paths


def test_bfcl_answers_are_found_by_id_and_kept_out_of_the_prompt(bfcl_files):
    problem = load(name="bfcl", test=str(bfcl_files[0])).tests["test"][0]
    system, user = (message["content"] for message in problem.prompt)
    assert read_calls(problem.answer) == [ToolCall("roll", {"n": 7})]
    assert '1. Name: roll\nDescription: Roll dice.\nParameters: {"n": {"type": "integer"}}' in system
    assert "7" not in system
    assert user == "**Dialogue Records History**\n<user> Roll 7. </user>"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (1, '"q7"', '"q9"', "no answer has the id 'q7'"),
        (1, "[7]", "[7", r"possible_answer/set.json:2: invalid JSON"),
        (1, '"roll"', '"toss"', "row 1: 'ground_truth' calls 'toss'"),
        (0, '"user"', '"assistant"', "row 1: 'question' must be a single turn"),
    ],
)
def test_bad_bfcl_files_are_refused(bfcl_files, file, old, new, message):
    bfcl_files[file].write_text(bfcl_files[file].read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load(name="bfcl", test=str(bfcl_files[0]))


def test_missing_bfcl_answers_are_named(bfcl_files):
    bfcl_files[1].unlink()
    with pytest.raises(InputError, match=r"possible_answer/set.json: no such file"):
        load(name="bfcl", test=str(bfcl_files[0]))
