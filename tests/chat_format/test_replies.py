import json

import pytest
from chat_formats import FAMILIES, Family, new_renderer, parse, renderer
from pydantic import BaseModel

import covey
from covey.envs.tools import Tool
from covey.rewards.markup import without_thinking


class Place(BaseModel):
    city: str


def add(a: int, note: str = "", limit: int | None = None, place: Place | None = None):
    """Add one."""


TOOLS = [Tool(add).schema]
PROBLEM = covey.Problem(id="p", prompt="Add.")


def read(name, reply, tools=None):
    """Parse a reply after the prompt that the family's template writes."""
    return parse(name, reply, tools, prompt=renderer(name).render(PROBLEM)[0])


def calls_in(reply):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in reply.message.get("tool_calls", ())]


def filled(text, thought="40 + 2 = 42", number=7, note="12"):
    return text.replace("THOUGHT", thought).replace("NUMBER", str(number)).replace("NOTE", note)


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_is_kept_apart_from_the_answer(name):
    text, message = read(name, filled(FAMILIES[name].answer))
    assert message == {"role": "assistant", "content": "42", "reasoning_content": "40 + 2 = 42"}
    assert text.replace("\n", "") == "<think>40 + 2 = 42</think>42"


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_that_never_ends_gives_no_answer(name):
    text, message = read(name, FAMILIES[name].answer.partition("THOUGHT")[0] + r"Is it \boxed{42}?")
    assert (message["content"], message["reasoning_content"]) == ("", r"Is it \boxed{42}?")
    assert text.startswith("<think>") and not without_thinking(text)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_has_the_types_of_its_schema_and_its_text_reads_the_same(name):
    reply = read(name, filled(FAMILIES[name].call), TOOLS)
    assert calls_in(reply) == [("add", {"a": 7, "note": "12"})]
    assert (reply.message["content"], reply.message["reasoning_content"]) == ("", "40 + 2 = 42")
    assert renderer(name).parser.parse_text(reply.text, TOOLS) == reply


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 2}'),
        ("mistral", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"a": 2}}]'),
        ("lfm2.5", "<|tool_call_start|>[add(a=1), add(a=2)]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:add{a:1}<tool_call|><|tool_call>call:add{a:2}<tool_call|>"),
    ],
)
def test_several_calls(name, reply):
    reply = read(name, reply, TOOLS)
    assert calls_in(reply) == [("add", {"a": 1}), ("add", {"a": 2})]
    assert len({call["id"] for call in reply.message["tool_calls"]}) == 2


def test_a_reply_of_countless_calls_is_not_parsed():
    assert "tool_call_error" in read("qwen3", f"<tool_call>{INNER}</tool_call>" * 300, TOOLS).message


def test_a_bare_call_that_is_cut_off_after_a_brace_is_no_call():
    assert not calls_in(read("llama3.1", '}{"name": "add", "parameters":', TOOLS))


def test_gpt_oss_may_name_the_tool_after_the_channel():
    reply = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>'
    assert calls_in(read("gpt-oss", reply, TOOLS)) == [("add", {"a": 1})]


INNER = json.dumps({"name": "add", "arguments": {"a": 2}})


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("note", INNER, INNER),
        ("note", " a\n", " a\n"),
        ("limit", "None", None),
        ("place", '{"city": "a"}', {"city": "a"}),
    ],
)
def test_the_schema_decides_what_a_tag_holds(key, written, value):
    reply = f"</think><tool_call><function=add><parameter={key}>\n{written}\n</parameter></function></tool_call>"
    assert calls_in(read("qwen3.5", reply, TOOLS)) == [("add", {key: value})]


def test_a_string_may_have_line_breaks():
    reply = '<tool_call>{"name": "add", "arguments": {"note": "a\nb"}}</tool_call>'
    assert calls_in(read("qwen3", reply, TOOLS)) == [("add", {"note": "a\nb"})]


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", '{"a": NaN}', r'{"a": "\ud800"}', '{"a": ' + "[" * 5000])
def test_a_broken_call_is_an_error_and_stays_in_the_text(arguments):
    written = f'<think>So</think><tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call>'
    text, message = read("qwen3", written, TOOLS)
    assert (text, message["reasoning_content"], "tool_calls" in message) == (written, "So", False)
    assert "cannot be read" in message["tool_call_error"]


@pytest.mark.parametrize("start", ["<think>", ""])
def test_a_call_inside_reasoning_is_no_call(start):
    assert not calls_in(read("qwen3", f"{start}<tool_call>{INNER}</tool_call></think>No.", TOOLS))


def test_without_tools_a_reply_is_read_as_it_was_written():
    written = f" <tool_call>{INNER}</tool_call>\n"
    assert read("qwen3", written) == (written, {"role": "assistant", "content": written})


def test_marks_that_are_spelt_out_or_belong_to_another_family_end_no_reasoning():
    encode = renderer("mistral").encode_after
    ids = [id for piece in ("[THINK]a[/TH", "INK]b</think>c") for id in encode("", piece)]
    text, message = renderer("mistral").parser.parse(ids, ())
    assert (message["reasoning_content"], without_thinking(text)) == ("a[/THINK]b</think>c", "")


@pytest.mark.parametrize(
    ("prompt", "prefill", "text", "content"),
    [
        ("<turn>assistant\n<think>\n\n</think>\n\n", "", "42", "42"),
        ("Use <think> tags.<end><turn>assistant\n", "", "42", "42"),
        ("A base model's prompt\n<think>\n", "", "<think>\n42", ""),
        ("<turn>assistant\nIt is ", "It is ", "42", "It is 42"),
        ("<turn>assistant\n<think>Perhaps it is ", "<think>Perhaps it is ", "<think>Perhaps it is 42", ""),
    ],
)
def test_what_the_prompt_began(prompt, prefill, text, content):
    reply = parse("qwen3", "42", prompt=prompt, prefill=prefill)
    assert (reply.text, reply.message["content"]) == (text, content)


def test_the_tokenizers_own_response_template_comes_first():
    call = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "kv-lines", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": call, "content": {"close": "<end>"}}
    family = Family(FAMILIES["qwen3"].template, "", "", ("<hm>", "</hm>"))
    own, _ = new_renderer(family, response_template={"start_anchor": "assistant\n", "fields": fields})
    reply = own.parser.parse(own.encode_after("", "So</hm>Wait.<do add>a: 7</do>"), own.encode_after("", "<hm>"), TOOLS)
    assert calls_in(reply) == [("add", {"a": 7})]
    assert reply.text.startswith("<think>So</think>Wait.<tool_call>")
    with pytest.raises(covey.InputError, match="response_template"):
        new_renderer(family, response_template={"fields": {"content": {"content": "yaml"}}})[0].parser  # noqa: B018
