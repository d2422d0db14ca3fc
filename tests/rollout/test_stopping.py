"""Stop strings, the prefill, and the end of a turn's tool calls."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import chat_formats
import pytest
import runs
from chat_formats import FAMILIES, new_renderer

import covey
from covey.chat_format.conversation import Conversation, DemonstrationEncoder
from covey.chat_format.renderer import ChatRenderer
from covey.engine.protocol import Completion, Sampling
from covey.engine.vllm.base import as_completion
from covey.envs.tools import Tool, ToolEnv
from covey.model.config import ModelConfig
from covey.rollout.client import EngineBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.edits import TurnEncoder
from covey.rollout.episode import EnvFactory, run_episodes


def add(a: int, note: str) -> str:
    """Add one."""
    return f"{a + 1} {note}"


PROBLEM = covey.Problem(id="p", prompt=[{"role": "user", "content": "Add."}], tools=[Tool(add).schema])
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "note": "ok"}}</tool_call>'
INVENTED = "\n<tool_response>999</tool_response> So it is 999, and there is much more to say about that."


def play(renderer, replies):
    """Run an episode on a stand-in for a vLLM server, which recites `replies`. Also return what it had to write."""
    waiting, left, written, default = [], iter(replies), [], Sampling(max_new_tokens=500, stop_ids=frozenset())

    def submit(index, context, seed, limit, sampling):
        ids = list(renderer.encode_after("", next(left)))
        waiting.append((index, as_completion(ids, [-1.0] * len(ids), sampling or default, len(ids))))
        written.append(renderer.decode(waiting[-1][1].token_ids))

    session = SimpleNamespace(busy=True, submit=submit, advance=lambda: [waiting.pop()], release=lambda index: None)
    backend = EngineBackend(SimpleNamespace(session=lambda sampling: session, version=0), renderer, default, None)
    factory = EnvFactory(make=partial(ToolEnv, tools=[Tool(add)]), instant=True)
    [state] = run_episodes([(PROBLEM, 0)], {"": factory}, backend, RolloutConfig(), 1, None)
    assert state.ending == "done"
    return state.turns, written


def with_prefill(name, prefill):
    _, info = new_renderer(FAMILIES[name])
    return ChatRenderer(ModelConfig(), info, prefill), info


@pytest.mark.parametrize("calls", [CALL, f"{CALL}\n{CALL}", f"<think>Write {CALL} and go on.</think>{CALL}"])
def test_a_turn_ends_at_the_end_of_its_calls(calls):
    renderer = chat_formats.renderer("no tools")
    (first, second), written = play(renderer, [calls + INVENTED, "2"])
    assert first.text == renderer.decode(first.response_ids) == calls and not first.truncated
    assert len(first.logprobs) == len(first.response_ids) and "999" not in written[0]
    assert [result["content"] for result in first.observation] == ["2 ok"] * (1 + ("\n" in calls))
    assert "999" not in renderer.decode(second.prompt_ids)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "mistral"])
def test_calls_end_a_turn_in_each_format_that_could_run_on(name):
    renderer = chat_formats.renderer(name)
    call = FAMILIES[name].call.replace("THOUGHT", "Hm").replace("NUMBER", "1").replace("NOTE", "ok")
    call = renderer.decode(renderer.encode_after("", call), special_tokens=True)
    (first, _), _ = play(renderer, [call + " It is 999.", FAMILIES[name].answer])
    assert renderer.decode(first.response_ids, special_tokens=True) == call
    assert first.observation[0]["content"] == "2 ok"


@pytest.mark.parametrize(
    "calls",
    [
        '[TOOL_CALLS]add[ARGS]{"a": 1, "note": "} x"}[TOOL_CALLS]add[ARGS]{"a": 1, "note": "ok"}',
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1, "note": "] x"}}, ' + CALL[11:-12] + "]",
    ],
)
def test_mistrals_calls_end_with_the_json_of_the_last(calls):
    renderer = chat_formats.renderer("mistral")
    (first, _), _ = play(renderer, [calls + INVENTED, "2"])
    assert renderer.decode(first.response_ids, special_tokens=True) == calls and len(first.observation) == 2


def test_a_shortened_completion_keeps_the_routes_of_its_tokens():
    whole = Completion(
        token_ids=[7, 8, 9], logprobs=[-1, -2, -3], fired=[0, 2], routes=(b"aabb", b"ccdd"), truncated=True
    )
    assert whole.first(2, prompt_length=2) == Completion(
        token_ids=[7, 8], logprobs=[-1, -2], fired=[0], routes=(b"aabbcc",)
    )


def test_a_prefill_starts_every_turn_and_is_not_sampled():
    renderer, info = with_prefill("no tools", "<think>So")
    turns, _ = play(renderer, [f" add.</think>{CALL}", " two.</think>2"])
    assert [turn.text for turn in turns] == [f"<think>So add.</think>{CALL}", "<think>So two.</think>2"]
    assert turns[1].message == {"role": "assistant", "content": "2", "reasoning_content": "So two."}
    assert all(renderer.decode(turn.prompt_ids).endswith("<think>So") for turn in turns)
    assert renderer.decode(turns[1].response_ids) == " two.</think>2" and turns[0].prompt_ids == renderer.encode(
        PROBLEM
    )

    written = [covey.Turn(**vars(turn) | {"response_ids": ()}) for turn in turns]  # as an edit or an expert gives them
    again = TurnEncoder(renderer, DemonstrationEncoder(renderer, info)).turns(PROBLEM, (), written)
    assert [(t.text, renderer.decode(t.response_ids)) for t in again] == [
        (t.text, renderer.decode(t.response_ids)) for t in turns
    ]


def test_a_prefill_keeps_the_sampled_tokens_in_later_turns():
    turns, _ = play(with_prefill("no tools", "Well:\n")[0], [CALL, "2"])
    for turn, following in pairwise(turns):
        assert following.prompt_ids[: len(turn.prompt_ids + turn.response_ids)] == turn.prompt_ids + turn.response_ids


def test_a_tag_that_the_template_opened_is_not_repeated_and_a_rows_own_start_wins():
    opening = FAMILIES["no tools"].template + "{{ '<think>\\n' if add_generation_prompt else '' }}"
    plain, info = new_renderer(FAMILIES["no tools"]._replace(template=opening))
    renderer = ChatRenderer(ModelConfig(), info, "<think>")
    assert plain.decode(plain.encode(PROBLEM), special_tokens=True).endswith("<think>\n")
    assert Conversation(renderer, PROBLEM).ids == plain.encode(PROBLEM)
    started = covey.Problem(id="p", prompt=[*PROBLEM.prompt, {"role": "assistant", "content": "It is"}])
    renderer, plain = with_prefill("no tools", "Well")[0], chat_formats.renderer("no tools")
    assert Conversation(renderer, started).ids == renderer.encode(started) == plain.encode(started)


@pytest.mark.parametrize("fast", [True, False])
def test_training_evaluation_and_generation_stop_and_prefill(tiny_model, tmp_path, fast):
    stops, seen = [*"aeiou12345", "zz"], []

    def record(completions, **_):
        seen.extend(completions)
        return runs.coin(completions)

    config = runs.config(
        tiny_model, rollout={"stop": stops, "prefill": "a="}, train={"steps": 1}, eval={"every": 1, "samples": 2}
    )
    config["model"]["fast_path"] = fast
    rewards = [{"name": record, "in_process": True}]
    run = covey.train(config, data=runs.ROWS, test=runs.TEST_ROWS[:4], rewards=rewards, out=tmp_path / "run")
    [turns] = covey.generate(run, ["1+1="], samples=8)
    assert len(seen) >= 24
    for text in (*seen, *(turn.text for turn in turns)):
        assert text.startswith("a=") and not any(stop in text[2:-1] for stop in stops)
    stopped = [turn for turn in turns if turn.text[-1] in stops]
    assert stopped and not any(turn.truncated for turn in stopped)
    assert run.metrics[0]["sampler_gap"] < 1e-4


@pytest.mark.parametrize("stop", [[""], [1], ["x" * 201]])
def test_a_bad_stop_string_is_refused(stop):
    with pytest.raises(covey.InputError, match="stop"):
        covey.Config.read({"rollout": {"stop": stop}})
