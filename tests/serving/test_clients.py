"""Real clients train through the endpoint, and their update equals a replay in plain transformers."""

import shutil
from pathlib import Path

import chat_formats
import pytest
import replay
import runs
import tiny

import covey

CLIENTS = Path(__file__).parent / "clients"
ROWS = [{"prompt": "Add some numbers.", "streams": False}, {"prompt": "Add some more.", "streams": True}]
# Whole phrases are single tokens, which the model draws with these logits. One call is not as a client would write it.
LOGITS = {
    '<tool_call>{"name": "add", "arguments": {"a": 100, "b": 23}}</tool_call>': 20.0,
    '<tool_call>{"name":"add","arguments":{"b":400,"a":56}}</tool_call>': 20.0,
    "<think>Let me see.</think>": 20.0,
    " Well,": 20.0,
    " é then": 20.0,
    "<end>": 21.2,
}


@pytest.fixture(scope="module")
def calling_model(tmp_path_factory):
    """A tiny model that thinks, talks and calls a tool at random."""
    folder, tokenizer = tmp_path_factory.mktemp("calling"), chat_formats.tokenizer(chat_formats.FAMILIES["no tools"])
    tokenizer.add_tokens([phrase for phrase in LOGITS if phrase != "<end>"])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "tie_word_embeddings": False}
    model = tiny.model(eos_token_id=tokenizer.eos_token_id, **sizes)
    # One feature is nearly constant, and so acts as the output layer's bias.
    model.model.embed_tokens.weight.data[:, 0], model.model.norm.weight.data[0] = 6.0, 1.0
    model.lm_head.weight.data[:, 0] = 0.0
    for phrase, logit in LOGITS.items():
        model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(phrase), 0] = logit / model.config.hidden_size**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), tokenizer


@pytest.mark.parametrize(
    "task",
    [
        *(
            pytest.param({"agent": f"{CLIENTS}/with_{name}.py:solve"}, id=name)
            for name in ("openai", "agents_sdk", "langgraph")
        ),
        pytest.param(
            {"agent_command": ["node", f"{CLIENTS}/with_node.mjs"]},
            id="node",
            marks=pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js"),
        ),
    ],
)
def test_a_clients_update_equals_a_replay(calling_model, task, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    (path, tokenizer), rollout = calling_model, {"group_size": 3, "max_new_tokens": 64, "temperature": 0.9}
    config = runs.config(path, task=task, rollout=rollout, train=replay.ONE_STEP)
    run = covey.train(config, data=ROWS, out=tmp_path / "run")

    assert [episode["ending"] for episode in run.episodes] == ["done"] * 6
    assert max(len(episode["turns"]) for episode in run.episodes) >= 3
    for turns in (episode["turns"] for episode in run.episodes):
        assert [turn["call"]["parent"] for turn in turns] == [None, *range(len(turns) - 1)]
        sampled = "".join(tokenizer.decode(turn["response_ids"]) for turn in turns[:-1])
        context = tokenizer.decode(turns[-1]["prompt_ids"])
        assert [context.count(f"<tool_response>{total}<") for total in (123, 456)] == list(
            map(sampled.count, ("100", "400"))
        )
        assert context.count("Let me see.") == sampled.count("Let me see.")  # although clients drop reasoning
    replay.assert_update_matches(run, path)
