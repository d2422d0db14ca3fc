"""The Berkeley Function Calling Leaderboard's single-turn Python sets, prompted as in ToolRL training."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from covey.errors import InputError
from covey.rewards.bfcl import OMITTED, fault_in_row
from covey.rewards.call_syntax import ToolCall, write_calls
from covey.tasks.base import Split, Task
from covey.tasks.readers import read_file
from covey.types import Message, Row

# The headings, tags and layout are those of ToolRL's prompts, so that a model trained on them is at home.
_SYSTEM = """You are an assistant who can call tools to do what the user asks.

**Available Tools**
{tools}

**Output Format**
```plaintext
<think> Your reasoning </think>
<tool_call>
{{"name": "the tool", "parameters": {{"a parameter": "its value"}}}}
...
</tool_call>
<response> Your reply to the user </response>
```

**Important Notes**
1. Always begin with `<think>`. Follow it with `<tool_call>` if you need tools, and with `<response>` if you do not.
2. Make every call that the request needs in one `<tool_call>` block, each on its own line, as a JSON object with \
"name" and "parameters". A tool that takes nothing gets an empty object."""


class Bfcl(Task):
    """BFCL's simple, multiple, parallel and parallel-multiple sets, with `possible_answer/` beside the file."""

    rewards: ClassVar[Sequence[str | Mapping[str, Any]]] = ("bfcl", "tool-format")

    def read_file(self, path: str, split: Split) -> Sequence[Row] | None:
        questions = read_file(path).rows
        if all("ground_truth" in row for row in questions):
            return None
        answers_path = os.path.join(os.path.dirname(path), "possible_answer", os.path.basename(path))
        if not os.path.isfile(answers_path):
            raise InputError(f"{answers_path}: no such file; BFCL keeps the answers to {path} there")
        answers = {str(row.get("id")): row.get("ground_truth") for row in read_file(answers_path).rows}
        for row in questions:
            if str(row.get("id")) not in answers:
                raise InputError(f"{answers_path}: no answer has the id {row.get('id')!r}")
        return [{**row, "ground_truth": answers[str(row.get("id"))]} for row in questions]

    def convert(self, row: Row) -> Row:
        if fault := fault_in_row(row):
            raise InputError(fault)
        schemas = {function["name"]: function["parameters"] for function in row["function"]}
        calls = [
            ToolCall(name, _first_choices(accepted, schemas[name].get("required", ())))
            for answer in row["ground_truth"]
            for name, accepted in answer.items()
        ]
        return {"prompt": _prompt(row), "answer": write_calls("I should call the tools that fit the request.", calls)}


def _prompt(row: Row) -> list[Message]:
    match row.get("question"):
        case [[*earlier, {"role": "user", "content": str(request)}]] if all(map(_is_system, earlier)):
            tools = "\n".join(_describe(number, function) for number, function in enumerate(row["function"], 1))
            system = "\n\n".join([_SYSTEM.format(tools=tools), *(message["content"] for message in earlier)])
            user = f"**Dialogue Records History**\n<user> {request} </user>"
            return [{"role": "system", "content": system}, {"role": "user", "content": user}]
    raise InputError("'question' must be a single turn with one user message: [[{role, content}]]")


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "system" and isinstance(message.get("content"), str)


def _describe(number: int, function: Row) -> str:
    schema = function["parameters"]
    return (
        f"{number}. Name: {function['name']}\n"
        f"Description: {function.get('description', '')}\n"
        f"Parameters: {json.dumps(schema['properties'], ensure_ascii=False)}\n"
        f"Required: {json.dumps(schema.get('required', []), ensure_ascii=False)}"
    )


def _first_choices(accepted: Mapping[str, Sequence[Any]], required: Sequence[str] = ()) -> dict[str, Any]:
    """One accepted value for each key that cannot be left out."""
    return {
        key: _example(next((option for option in options if option != OMITTED), OMITTED))
        for key, options in accepted.items()
        if key in required or OMITTED not in options
    }


def _example(option: Any) -> Any:
    if isinstance(option, dict):
        return _first_choices(option)
    return [_example(item) for item in option] if isinstance(option, list) else option
