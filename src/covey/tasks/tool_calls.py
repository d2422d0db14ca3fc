"""Tool calling in ToolRL's format: its published data, and generated requests that a very small model can attempt."""

import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from covey.errors import InputError
from covey.rewards.call_syntax import ToolCall, write_calls
from covey.tasks.base import Split, Task
from covey.types import Message, Row


class _GradedAsToolRL(Task):
    # Correctness is 0 for every response where the reference has no call, so it cannot say which are right.
    rewards: ClassVar[Sequence[str | Mapping[str, Any]]] = (
        "tool-correctness",
        "tool-format",
        {"name": "tool-match", "weight": 0.0},
    )
    success: ClassVar[Mapping[str, Any] | None] = {"reward": "tool-match"}


class ToolRL(_GradedAsToolRL):
    """ToolRL's tool-calling dialogues, from its Parquet files or rlla_sft.json."""

    def convert(self, row: Row) -> Row:
        if "prompt" in row or "instruction" not in row:
            return {}  # the usual columns, verl's among them
        for column in ("instruction", "input", "output"):
            if not isinstance(row.get(column), str):
                raise InputError(f"a ToolRL row with no 'prompt' needs text in {column!r}")
        prompt = [{"role": "system", "content": row["instruction"]}, {"role": "user", "content": row["input"]}]
        return {"prompt": prompt, "answer": row["output"]}


class ToolCalls(_GradedAsToolRL):
    """Generated one-line requests for one of four tools, after two worked examples."""

    preamble: bool = True
    """False leaves out the list of tools and the examples, for a model that has been taught them."""

    def rows(self, split: Split) -> Sequence[Row]:
        chosen = {"test": slice(0, 200), "validation": slice(200, 400), "train": slice(400, None)}[split]
        preamble = list(_preamble()) if self.preamble else []
        return [
            {"prompt": [*preamble, {"role": "user", "content": request}], "answer": _reference(call)}
            for request, call in _shuffled_requests()[chosen]
        ]


_TOOLS = (
    "You call tools. The tools are add(a, b), set_timer(minutes), get_weather(city, days) and pay(person, dollars)."
)
# Their values lie outside those generated, so that copying an example is never right.
_EXAMPLES = (
    ("What is 31 plus 58?", ToolCall("add", {"a": 31, "b": 58})),
    ("Get the weather in Oslo for 3 days.", ToolCall("get_weather", {"city": "Oslo", "days": 3})),
)
_CITIES = """Athens Berlin Boston Cairo Chicago Delhi Denver Dublin Lagos Lima Lisbon London Madrid Miami Moscow
Nairobi Paris Prague Rome Seattle Seoul Sydney Tokyo Toronto Vienna"""
_PEOPLE = "Alice Anna Ben Carlos Chen David Emma Fatima Grace Ivan James Kate Leo Maria Nina Omar Paul Rosa Sam Tom"


def _requests() -> Iterator[tuple[str, ToolCall]]:
    for a, b in itertools.product(range(2, 26), repeat=2):
        yield f"What is {a} plus {b}?", ToolCall("add", {"a": a, "b": b})
    for minutes in range(2, 241):
        yield f"Set a timer for {minutes} minutes.", ToolCall("set_timer", {"minutes": minutes})
    for city, days in itertools.product(_CITIES.split(), range(2, 22)):
        yield f"Get the weather in {city} for {days} days.", ToolCall("get_weather", {"city": city, "days": days})
    for person, dollars in itertools.product(_PEOPLE.split(), range(5, 130, 5)):
        yield f"Pay {person} {dollars} dollars.", ToolCall("pay", {"person": person, "dollars": dollars})


@functools.cache
def _shuffled_requests() -> list[tuple[str, ToolCall]]:
    requests = list(_requests())
    random.Random(0).shuffle(requests)
    return requests


def _preamble() -> Iterator[Message]:
    yield {"role": "system", "content": _TOOLS}
    for request, call in _EXAMPLES:
        yield {"role": "user", "content": request}
        yield {"role": "assistant", "content": _reference(call)}


def _reference(call: ToolCall) -> str:
    return write_calls(f"I will call {call.name}.", [call])
