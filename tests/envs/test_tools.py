import json
from typing import Literal

import pytest
import runs
import tiny
from hypothesis import given
from hypothesis import strategies as st
from sandboxing import needs_sandbox

import covey
from covey.chat.renderer import ChatRenderer
from covey.chat.tool_calls import requests_in
from covey.envs.tools import Tool, ToolEnv, calculator, python


def weather(city: str, days: int = 1, unit: Literal["C", "F"] = "C") -> dict:
    """Look up the forecast.

    Args:
        city: Where, in
            English.
        days (int): How far ahead.

    Returns:
        The forecast.
    """
    return {"city": city, "days": days + 0, "degrees": {"Oslo": 3}[city]}


async def echo(text):
    return text


TOOLS = [Tool(weather), Tool(echo)]


def answer(reply, native=True):
    return ToolEnv(covey.Problem(id="p", prompt="?"), 0, TOOLS, native).step(reply)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_a_functions_schema():
    properties = {
        "city": {"type": "string", "description": "Where, in English."},
        "days": {"type": "integer", "default": 1, "description": "How far ahead."},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": ""},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "Look up the forecast.", "parameters": parameters}
    assert Tool(weather).schema == {"type": "function", "function": function}


@pytest.mark.parametrize(
    "reply",
    [
        '<think>{"name": "echo", "arguments": {}}</think>So:\n' + call("weather", city="Oslo", days=2),
        '{"name": "weather", "parameters": {"city": "Oslo", "days": "2"}}',
        '[TOOL_CALLS] [{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\", \\"days\\": 2}", "id": "a"}]',
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n",
    ],
    ids=["qwen", "llama", "mistral", "tags"],
)
def test_forms_of_call(reply):
    step = answer(reply)
    [message] = step.observation
    assert (message["role"], message["name"], step.done, step.invalid) == ("tool", "weather", False, False)
    assert json.loads(message["content"]) == {"city": "Oslo", "days": 2, "degrees": 3}


@pytest.mark.parametrize(
    ("reply", "told", "invalid"),
    [
        (call("wether", city="Oslo"), "did you mean 'weather'", True),
        (call("weather", city="Oslo", days="soon"), "days: should be a valid integer", True),
        (call("weather"), "city", True),
        ("<tool_call>{'name': 'weather'}</tool_call>", "cannot be read", True),
        (call("echo", text="a") * 17, "at most 16", True),
        (call("weather", city="Rome"), "KeyError", False),
        (call("echo", text="a" * 5000), "a [cut off]", False),
    ],
)
def test_the_model_is_told_what_went_wrong(reply, told, invalid):
    step = answer(reply)
    assert told in step.observation[0]["content"]
    assert (step.done, step.invalid) == (False, invalid)


def test_a_reply_with_no_call_ends_the_episode():
    assert answer('It is {"name": "Bob", "parameters": {}}').done


PIECES = [
    "<tool_call>",
    "</tool_call>",
    '{"name":',
    '"echo"',
    ',"arguments":',
    '{"text":',
    "}",
    "[",
    '"\\ud800"',
    "1e999",
]
PIECES += ["<function=echo>", "<parameter=text>", "</think>", '{"', "null"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join))
def test_any_reply_is_answered(reply):
    step = answer(reply, native=False)
    assert step.done != step.observation.startswith("<tool_response>")


def test_a_huge_reply():
    assert requests_in('{"a":' * 500_000, ["echo"]) == []


def test_calculator():
    assert [calculator(text) for text in ("(3 + 5) / 2", "1/3", "0.1 + 0.2")] == ["4", "0.333333333333", "0.3"]
    with pytest.raises(ValueError, match="write only numbers"):
        calculator("__import__('os')")


@needs_sandbox
def test_python_runs_in_the_sandbox(tmp_path):
    (tmp_path / "secret").write_text("x")
    assert python("print(sum(range(10)))") == "45"
    assert python(f"open({str(tmp_path / 'secret')!r})").startswith("Error: FileNotFoundError")


SHOWS_TOOLS = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + tiny.TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)


def evaluate(folder, template, monkeypatch):
    """The model's words are replaced: it calls the calculator, and then repeats what it was last shown."""
    shown, render = [], ChatRenderer.render
    monkeypatch.setattr(ChatRenderer, "render", lambda *a, **k: shown.append(render(*a, **k)[0]) or render(*a, **k))
    first = call("calculator", expression="6*7")
    monkeypatch.setattr(
        ChatRenderer, "decode", lambda *_: shown[-1].rpartition(first)[2] if first in shown[-1] else first
    )
    (folder / "template.jinja").write_text(template)
    model = {
        "name": tiny.save(folder / "model", max_position_embeddings=1024),
        "chat_template": str(folder / "template.jinja"),
    }
    config = runs.config("") | {"model": model, "eval": {"samples": 1}}
    rewards = [{"name": lambda completions, **_: ["42" in text for text in completions], "in_process": True}]
    return covey.evaluate(config, test=[{"prompt": "six sevens"}], rewards=rewards, tools=["calculator"])[
        "test"
    ], shown[-1]


def test_tools_go_through_the_models_template(tmp_path, monkeypatch):
    line, context = evaluate(tmp_path, SHOWS_TOOLS, monkeypatch)
    assert context == f"calculator <s>u:six sevens<end>a:{call('calculator', expression='6*7')}<end>t:42<end>a:"
    assert (line["avg"], line["turns/mean"]) == (1, 2)


def test_a_template_without_tools(tmp_path, monkeypatch, capsys):
    line, context = evaluate(tmp_path, tiny.TEMPLATE, monkeypatch)
    assert "Work out an arithmetic expression." in context
    assert context.endswith("<end>u:<tool_response>42</tool_response><end>a:")
    assert line["avg"] == 1
    assert "does not show tools" in capsys.readouterr().err


def test_a_template_whose_calls_cannot_be_read_is_refused(tmp_path, monkeypatch):
    with pytest.raises(covey.InputError, match="cannot follow"):
        evaluate(tmp_path, SHOWS_TOOLS.replace("c.function | tojson", "c.function.name ~ '(...)'"), monkeypatch)
