"""Which earlier call a request continues, and the context and seed that it gets."""

from itertools import permutations

import pytest
from chat_formats import FAMILIES, new_renderer

from covey.chat_format.conversation import Conversation
from covey.engine.protocol import Completion
from covey.envs.tools import Tool
from covey.rollout.agents.calls import CallTree
from covey.rollout.client import _turn
from covey.serving import chat
from covey.serving.protocol import Call, Reply


def add(a: int, note: str) -> str:
    """Add one."""


ASK, TOOLS = {"role": "user", "content": "Add."}, [Tool(add).schema]


class Episode:
    def __init__(self, name):
        self.renderer, _ = new_renderer(FAMILIES[name])
        self.call_text = FAMILIES[name].call.replace("THOUGHT", "First").replace("NUMBER", "40").replace("NOTE", "ok")
        self.tree = CallTree("p", 0, lambda problem: Conversation(self.renderer, problem, may_continue=False))

    def ask(self, *messages, reply=None, **fields):
        """Send a request as JSON has it, and have the model give `reply`."""
        node = self.tree.add(call := Call(chat.read({"messages": list(messages), "tools": TOOLS, **fields})))
        ids = list(self.renderer.encode_after("", reply or self.call_text))
        turn = node.set_turn(_turn(node.conversation.ids, Completion(token_ids=ids), node.conversation.parse(ids), 0))
        call.answer(Reply.of(call.request, turn, {}))
        call.delivered = True
        return node


def sent_back(arguments='{ "note":"ok", "a":40 }', **fields):
    """The call and its result as a framework might send them: its own id and JSON, no reasoning and no tool name."""
    call = {"id": "call_theirs", "type": "function", "function": {"name": "add", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_theirs", "content": "41 ok"}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}, result


@pytest.mark.parametrize("name", FAMILIES)
def test_history_as_clients_send_it_continues_the_sampled_ids(name):
    episode = Episode(name)
    first = episode.ask(ASK)
    second = episode.ask(ASK, *sent_back())
    sampled = first.turn.prompt_ids + first.turn.response_ids
    assert second.parent is first and second.conversation.ids[: len(sampled)] == sampled
    assert "41 ok" in episode.renderer.decode(second.conversation.ids[len(sampled) :])


@pytest.mark.parametrize(
    ("messages", "fields", "shown"),
    [
        ([ASK, *sent_back('{"a": 77, "note": "ok"}')], {}, "77"),
        ([ASK, *sent_back(reasoning_content="Other")], {}, "Other"),
        ([ASK, *sent_back(content="Remark")], {}, "Remark"),
        ([{"role": "user", "content": "Summed up."}, *sent_back()], {}, "Summed up."),
        ([ASK, *sent_back()], {"tools": [*TOOLS, {"type": "function", "name": "handoff"}]}, "handoff"),
    ],
)
def test_history_that_was_changed_is_a_branch_that_shows_the_change(messages, fields, shown):
    episode = Episode("qwen3.5")
    episode.ask(ASK)
    node = episode.ask(*messages, **fields)
    assert node.parent is None and shown in episode.renderer.decode(node.conversation.ids)


def test_a_stop_string_that_the_client_never_saw_is_not_in_its_next_context():
    episode = Episode("no tools")
    first = episode.ask(ASK, reply="Act. HALT", stop="HALT")
    second = episode.ask(ASK, first.call.result().message, ASK)
    text = episode.renderer.decode(second.conversation.ids)
    assert "Act." in text and "HALT" not in text


def test_a_final_assistant_message_gets_a_new_reply():
    episode = Episode("no tools")
    node = episode.ask(ASK, {"role": "assistant", "content": "Said."})
    assert not episode.renderer.decode(node.conversation.ids).endswith("Said.") and not node.conversation.prefill


def test_seeds_do_not_depend_on_arrival_and_identical_calls_differ():
    def seeds(texts):
        episode = Episode("no tools")
        nodes = [(text, episode.ask({"role": "user", "content": text})) for text in texts]
        return frozenset((text, node.seed, node.turn.message["tool_calls"][0]["id"]) for text, node in nodes)

    [found] = {seeds(order) for order in set(permutations("aab"))}
    assert len({seed for _, seed, _ in found}) == len({id for *_, id in found}) == 3


def test_a_call_whose_parent_is_not_trained_records_its_whole_context():
    episode = Episode("no tools")
    episode.ask(ASK, model="untrained")
    episode.ask(ASK, *sent_back())
    [turn] = episode.tree.turns()
    assert turn.call.parent is None and [m["role"] for m in turn.call.messages] == ["user", "assistant", "tool"]


def test_an_odd_schema_does_not_stop_a_call_from_being_read():
    tool = {"type": "function", "name": "add", "parameters": {"$defs": 3, "properties": {"a": {"$ref": "x"}}}}
    [call] = Episode("no tools").ask(ASK, tools=[tool]).turn.message["tool_calls"]
    assert call["function"]["arguments"] == {"a": 40, "note": "ok"}
