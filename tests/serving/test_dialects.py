"""What is read from requests and written in replies. The `openai` package's types are the reference for both."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from covey.serving import chat, responses
from covey.serving.protocol import ApiError, Reply, Request, context_length_exceeded
from covey.types import Turn

CHAT, RESPONSES = "chat/completions", "responses"
QUESTION = {"role": "user", "content": "Add 2 and 3."}
BODIES = {CHAT: {"messages": [QUESTION]}, RESPONSES: {"input": [QUESTION]}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {}}}}
CALLS = [
    {"id": "c00000000", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "note": "é\n"}}},
    {"id": "c00000001", "type": "function", "function": {"name": "add", "arguments": {}}},
]
WHOLE = {"content": "I will add.", "reasoning_content": "Use the tool.", "tool_calls": CALLS}
RESULTS = [{"role": "tool", "content": "5", "tool_call_id": call["id"]} for call in CALLS]
both = pytest.mark.parametrize("route", BODIES)


def events(response):
    """Return each server-sent event's name, if it has one, and its data."""
    assert response.headers["content-type"].startswith("text/event-stream") and response.text.endswith("\n\n")
    blocks = (dict(line.split(": ", 1) for line in block.split("\n")) for block in response.text[:-2].split("\n\n"))
    return [(block.get("event"), block["data"]) for block in blocks]


def event_type(name):
    types = openai.types.responses
    words = name.replace("output_text", "text").replace(".", "_").split("_")
    return getattr(types, f"{''.join(map(str.title, words))}Event")


def test_a_chat_completion_has_openais_form_and_comes_back_as_the_same_message(caller):
    caller.message, caller.finish_reason = WHOLE, "tool_calls"
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    completion = ChatCompletion.model_validate(caller.post(CHAT, BODIES[CHAT] | {"tools": tools}).json(), strict=True)
    [choice] = completion.choices
    assert (completion.model, choice.finish_reason, completion.usage.total_tokens) == ("policy", "tool_calls", 10)
    assert caller.calls[0].request == Request(messages=[QUESTION], tools=[{"type": "function", "function": FUNCTION}])

    caller.openai.chat.completions.create(model="x", messages=[QUESTION, choice.message, *RESULTS])
    assert caller.calls[1].request.messages == [QUESTION, {"role": "assistant", **WHOLE}, *RESULTS]


@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
def test_a_response_has_openais_form_and_comes_back_as_the_same_message(caller, history):
    caller.message, caller.finish_reason = WHOLE, "tool_calls"
    body = {"input": QUESTION["content"], "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    response = Response.model_validate(caller.post(RESPONSES, body).json(), strict=True)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (response.output_text, response.status, response.temperature) == ("I will add.", "completed", 0.7)
    assert caller.calls[0].request == Request(
        messages=[{"role": "system", "content": "Be brief."}, QUESTION],
        tools=[{"type": "function", "function": FUNCTION}],
    )

    results = [{"type": "function_call_output", "call_id": call["id"], "output": "5"} for call in CALLS]
    references = [{"type": "item_reference", "id": item.id} for item in response.output]
    given = {
        "items": {"input": [QUESTION, *response.output, *results]},
        "references": {"input": [QUESTION, *references, *results]},
        "previous_response_id": {"input": results, "previous_response_id": response.id},
    }
    caller.openai.responses.create(model="x", **given[history])
    assert caller.calls[1].request.messages == [QUESTION, {"role": "assistant", **WHOLE}, *RESULTS]


def test_one_key_cannot_read_anothers_responses(caller, new_caller):
    id = caller.openai.responses.create(model="x", input="A secret").id
    with pytest.raises(openai.BadRequestError, match="send the history in `input`") as refused:
        new_caller().openai.responses.create(model="x", input="Say it again", previous_response_id=id)
    assert refused.value.code == "previous_response_not_found"


@pytest.mark.parametrize("usage", [False, True])
def test_a_chat_stream_adds_up_to_the_completion(caller, usage):
    caller.message, caller.finish_reason = WHOLE, "tool_calls"
    options = {"stream_options": {"include_usage": usage}}
    *data, last = (data for _, data in events(caller.post(CHAT, BODIES[CHAT] | options | {"stream": True})))
    chunks = [ChatCompletionChunk.model_validate_json(each, strict=True) for each in data]
    assert last == "[DONE]" and len({chunk.id for chunk in chunks}) == 1
    if usage:
        assert (chunks[-1].choices, chunks.pop().usage.completion_tokens) == ([], 3)
    assert not any(chunk.usage for chunk in chunks) and chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["tool_calls"]

    with caller.openai.chat.completions.stream(model="x", **BODIES[CHAT], **options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.reasoning_content) == ("I will add.", "Use the tool.")
    made = [(call.id, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert made == [(call["id"], call["function"]["arguments"]) for call in CALLS]


def text_events(kind, deltas=1):
    inner = [*[f"{kind}.delta"] * deltas, f"{kind}.done"]
    return ["output_item.added", "content_part.added", *inner, "content_part.done", "output_item.done"]


CALL_EVENTS = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        (WHOLE, "tool_calls", [*text_events("reasoning_text"), *text_events("output_text"), *CALL_EVENTS * 2]),
        ({"content": "", "tool_calls": CALLS[:1]}, "tool_calls", CALL_EVENTS),
        ({"content": ""}, "stop", text_events("output_text", 0)),
        ({"content": "It is"}, "length", text_events("output_text")),
    ],
)
def test_a_response_stream_has_openais_events_in_order(caller, message, finish_reason, expected):
    caller.message, caller.finish_reason = message, finish_reason
    sent = events(caller.post(RESPONSES, BODIES[RESPONSES] | {"stream": True}))
    ending = "incomplete" if finish_reason == "length" else "completed"
    assert [name for name, _ in sent] == [f"response.{name}" for name in ("created", "in_progress", *expected, ending)]
    parsed = [event_type(name).model_validate_json(data, strict=True) for name, data in sent]
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))
    output = parsed[-1].response.output
    assert [event.item for event in parsed if event.type == "response.output_item.done"] == output
    assert all(event.item_id == output[event.output_index].id for event in parsed if hasattr(event, "item_id"))


@both
def test_text_is_streamed_before_the_reply_is_done_and_a_late_failure_is_reported(caller, route):
    caller.held, caller.partial = True, {"reasoning_content": "Hm", "content": " It"}
    api = caller.openai.chat.completions if route == CHAT else caller.openai.responses

    def texts(stream):
        for event in stream:
            if route == CHAT and event.choices[0].delta.content:
                yield event.choices[0].delta.content
            elif route == RESPONSES and event.type == "response.output_text.delta":
                yield event.delta
            elif route == RESPONSES and event.type == "response.failed":
                raise openai.OpenAIError(event.response.error.message)

    stream = texts(api.create(model="x", **BODIES[route], stream=True))
    assert next(stream) == " It"
    caller.message = {"reasoning_content": "Hm", "content": "It is 5."}
    caller.answer(caller.calls[-1])
    assert list(stream) == [" is 5."]

    stream = texts(api.create(model="x", **BODIES[route], stream=True))
    next(stream)
    caller.calls[-1].refuse(ApiError("the engine died", status=500))
    with pytest.raises(openai.OpenAIError, match="the engine died"):
        list(stream)


@both
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_context_is_openais_error_even_in_a_stream(caller, route, stream):
    caller.held = True
    response = caller.later(route, BODIES[route] | {"stream": stream})
    caller.next_call().refuse(context_length_exceeded(70, 64))
    response = response()
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 64 tokens" in error["message"]


def test_the_model_is_listed(caller):
    [model] = caller.openai.models.list()
    assert Model.model_validate(model.to_dict()).id == caller.openai.models.retrieve("org/other").id == "policy"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SHARED_REFUSALS = [
    {"frequency_penalty": 0.5},
    {"presence_penalty": -1},
    {"repetition_penalty": 1.1},
    {"min_p": 0.1},
    {"logit_bias": {"5": 100}},
    {"top_logprobs": 2},
    {"tool_choice": "required"},
    {"tool_choice": {"type": "function", "name": "add"}},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"temperature": -1},
    {"temperature": "0"},
    {"top_p": 1.5},
    {"seed": 0.5},
    {"stream": "yes"},
    {"stop": [""]},
    {"stop": ["a"] * 17},
    {"tools": [{"type": "function", **FUNCTION}] * 129},
    {"temprature": 0},
]
REFUSALS = [
    *((route, fields, min(fields)) for route in BODIES for fields in SHARED_REFUSALS),
    *((route, {"tools": [{"type": "web_search"}]}, "tools[0].type") for route in BODIES),
    (CHAT, {"n": 2}, "n"),
    (CHAT, {"logprobs": True}, "logprobs"),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"functions": [FUNCTION]}, "functions"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": True}, "max_completion_tokens"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [QUESTION] * 4097}, "messages"),
    (CHAT, {"messages": [{"role": "human", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "tool", "content": "5"}]}, "messages[0].tool_call_id"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}}, "text.format"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
]


@pytest.mark.parametrize(("route", "fields", "param"), REFUSALS, ids=[f"{each[0]}-{each[2]}" for each in REFUSALS])
def test_what_cannot_be_honoured_is_refused_by_name(caller, route, fields, param):
    response = caller.post(route, BODIES[route] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param) and not caller.calls


def test_values_that_ask_for_nothing_are_accepted(caller):
    neutral = {
        "n": 1,
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "logprobs": False,
        "tool_choice": "auto",
        "tools": [],
    }
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "response_format": {"type": "text"}, "stop": None}
    assert caller.post(CHAT, BODIES[CHAT] | neutral | harmless).status_code == 200
    assert caller.calls[0].request == Request(messages=[QUESTION])


def test_limits_and_settings_reach_the_handler(caller):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    fields = {
        "max_tokens": 5,
        "stop": "\n",
        "parallel_tool_calls": False,
        "top_k": -1,
        "seed": 3,
        "tool_choice": "none",
    }
    tools = [{"type": "function", "function": FUNCTION}]
    caller.post(
        CHAT, {"messages": [{"role": "developer", "content": parts}], "tools": tools, "model": "gpt-4o", **fields}
    )
    assert caller.calls[0].request == Request(
        messages=[{"role": "system", "content": "One\nTwo"}],
        model="gpt-4o",
        tools=[],
        parallel_calls=False,
        max_tokens=5,
        stop=("\n",),
        settings={"top_k": 0, "seed": 3},
    )


def test_a_setting_that_does_not_hold_is_warned_of_once(caller, warned):
    warned.clear()
    for temperature in (0.7, 0, 0.2):
        caller.openai.responses.create(model="x", input="Hi", temperature=temperature, reasoning={"effort": "low"})
    assert warned == [
        "a request to the endpoint asked for reasoning_effort='low', but it has no effect here",
        "a request to the endpoint asked for temperature=0, but the run's temperature of 0.7 holds",
    ]


def test_a_reply_leaves_out_the_stop_string_and_calls_that_are_not_allowed():
    message = {"role": "assistant", "content": "Act. Observation: x", "tool_calls": CALLS, "tool_call_error": "no"}
    ids = {"prompt_ids": (1, 2, 3), "response_ids": (4, 5), "logprobs": (), "entropies": ()}
    turn = Turn(**ids, text="", message=message, truncated=False, policy_version=0)
    reply = Reply.of(Request(messages=[], stop=("x", " Obs"), parallel_calls=False), turn, {})
    assert reply.message == {"role": "assistant", "content": "Act.", "tool_calls": CALLS[:1]}
    assert (reply.finish_reason, reply.prompt_tokens, reply.completion_tokens) == ("tool_calls", 3, 2)


READERS = {CHAT: chat.read, RESPONSES: lambda body: responses.read(body, lambda _: None)}
FIELDS = {
    CHAT: sorted(CompletionCreateParamsStreaming.__annotations__),
    RESPONSES: sorted(ResponseCreateParamsStreaming.__annotations__),
}


@both
def test_every_field_of_openais_has_a_rule(route):
    def is_unknown(name):
        try:
            READERS[route](BODIES[route] | {name: "?"})
        except ApiError as error:
            return error.code == "unknown_parameter"

    assert [name for name in (*FIELDS[route], "made_up") if is_unknown(name)] == ["made_up"]


WORDS = st.sampled_from(
    "role user assistant tool content type text function name arguments parameters properties id tool_calls call_id "
    "tool_call_id message reasoning summary function_call function_call_output output item_reference format".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
    max_leaves=8,
)


@both
@given(data=st.data())
def test_any_json_is_read_or_refused(route, data):
    name = data.draw(st.sampled_from(FIELDS[route]) | st.sampled_from([min(BODIES[route]), "tools"]))
    try:
        request = READERS[route](BODIES[route] | {name: data.draw(VALUES | st.lists(VALUES, max_size=2))})
    except ApiError as error:
        assert error.param.startswith(name)
    else:
        assert all(isinstance(message["content"], str) for message in request.messages)
