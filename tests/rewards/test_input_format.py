from dataclasses import replace

import pytest
from PIL import Image
from rewards.grading import grade, grader_of

from covey.errors import InputError
from covey.tasks.config import TaskConfig
from covey.tasks.loading import load_data
from covey.types import Response

ASKED = [{"role": "user", "content": "Q"}]
SYSTEM = [{"role": "system", "content": "Be brief."}]
SAID = [{"role": "assistant", "content": "A"}]


def arguments(row, task=None, **table):
    """The prompt and the completion that a function in TRL's form gets for a row."""
    seen = []

    def spy(prompts, completions):
        seen.extend([*prompts, *completions])
        return [0]

    data = load_data(TaskConfig.read(task or {}), seed=0, rewards=None, data=[{"answer": "1", **row}], need_test=False)
    [problem] = data.sample(1)
    with grader_of({"name": spy, "in_process": True, **table}) as grader:
        grader.grade([Response(problem=replace(problem, source=""), text="A", messages=SAID if problem.tools else ())])
    return seen


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({}, {}),
        ({}, {"system_prompt": "Be brief."}),
        ({}, {"system_prompt": "Be brief.", "prompt_template": "{prompt}", "tools": ["calculator"]}),
        ({"system": "Be brief."}, {}),
        ({"image": Image.new("RGB", (32, 32))}, {"system_prompt": "Be brief."}),
    ],
)
def test_a_row_of_text_gives_text_whatever_is_added_to_it(columns, task):
    assert arguments({"prompt": "Q", **columns}, task) == ["Q", "A"]


def test_a_row_of_messages_gives_messages():
    assert arguments({"prompt": ASKED}) == [ASKED, SAID]
    assert arguments({"prompt": ASKED}, {"system_prompt": "Be brief."}) == [SYSTEM + ASKED, SAID]


@pytest.mark.parametrize("prompt", ["Q", ASKED])
def test_a_reward_can_ask_for_either_form(prompt):
    assert arguments({"prompt": prompt}, input_format="messages") == [ASKED, SAID]
    assert arguments({"prompt": prompt}, {"system_prompt": "Be brief."}, input_format="text") == ["Q", "A"]


@pytest.mark.parametrize("name", ["math", lambda solution_str: 0])
def test_a_form_that_cannot_be_given_is_refused(name):
    with pytest.raises(InputError, match="input_format"):
        grade({"name": name, "input_format": "messages", "in_process": True}, "A")
