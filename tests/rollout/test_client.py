"""The client that episodes chat with, against an engine whose replies are known."""

import pytest
import runs
import tiny

from covey.chat_format.renderer import ChatRenderer
from covey.engine.protocol import Completion, Sampling
from covey.errors import InputError
from covey.model.config import ModelConfig
from covey.model.info import read_model_info
from covey.rollout.client import EngineBackend
from covey.rollout.config import RolloutConfig
from covey.rollout.episode import EpisodeState, run_episodes
from covey.types import Problem

PROBLEM = Problem(id="a", prompt="hi")


class FixedEngine:
    version, busy = 0, True

    def __init__(self):
        self.reply, self.waiting, self.seeds = tiny.tokenizer().encode("12", add_special_tokens=False), [], []

    def session(self, sampling):
        return self

    def submit(self, episode, context, seed, limit, sampling):
        self.waiting.append(episode)
        self.seeds.append(seed)

    def advance(self):
        waiting, self.waiting = self.waiting, []
        return [(episode, Completion(token_ids=self.reply)) for episode in waiting]

    def release(self, episode):
        pass


@pytest.fixture
def renderer(tiny_model):
    config = ModelConfig(name=tiny_model)
    return ChatRenderer(config, read_model_info(config))


def backend_of(engine, renderer, context=None):
    return EngineBackend(engine, renderer, Sampling(max_new_tokens=4, stop_ids=frozenset()), context)


def test_a_group_is_one_turn_each_and_renders_its_prompt_once(renderer, monkeypatch):
    expected, engine, rendered, render = renderer.encode(PROBLEM), FixedEngine(), [], renderer.render
    monkeypatch.setattr(renderer, "render", lambda *given: rendered.append(given) or render(*given))
    starts = [(PROBLEM, seed) for seed in (7, 8, 9)]
    states = run_episodes(starts, {}, backend_of(engine, renderer), RolloutConfig(), 3, None)
    assert [[(turn.prompt_ids, turn.text) for turn in state.turns] for state in states] == [[(expected, "12")]] * 3
    assert (engine.seeds, len(rendered)) == ([7, 8, 9], 1)


def test_a_prompt_that_fills_the_context_is_refused(renderer):
    with pytest.raises(InputError, match="a: the prompt leaves no room"):
        run_episodes([(PROBLEM, 0)], {}, backend_of(FixedEngine(), renderer, context=1), RolloutConfig(), 1, None)


def test_messages_continue_the_last_turn_or_start_afresh(renderer):
    backend, state = backend_of(FixedEngine(), renderer), EpisodeState(problem=PROBLEM)
    client = backend.client(0, state, 0)
    roles = ("user", "assistant", "user")
    continued = [{"role": role, "content": text} for role, text in zip(roles, ("hi", "12", "go"), strict=True)]
    for messages in ("hi", continued, [{"role": "user", "content": "other"}]):
        call = client.chat(messages)
        call.send(None)
        with pytest.raises(StopIteration):
            call.send(backend.advance()[0][1])
    first, second, third = state.turns
    sampled = first.prompt_ids + first.response_ids
    assert second.prompt_ids[: len(sampled)] == sampled
    assert third.prompt_ids == renderer.encode(Problem(id="b", prompt="other"))


NOISY = """
import covey
class Noisy(covey.Environment):
    instant = {instant}
    def expert(self):
        return "go"
    def step(self, reply):
        print("noise")
        return covey.Step(done=True)
"""


@pytest.mark.parametrize("instant", [True, False])
def test_what_an_environment_prints_stays_out_of_a_commands_results(instant, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY.format(instant=instant))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}\n')
    settings = f"task.environment={tmp_path}/noisy.py:Noisy", f"task.train={tmp_path}/rows.jsonl", "eval.every=0"
    done = runs.command("expert", *settings, "--episodes", 1)
    assert done.exit_code == 0 and "noise" in done.stderr
    assert "response" in done.stdout and "noise" not in done.stdout
