"""Whole runs with the parts that choose problems, and those that edit what was sampled."""

import tomllib
from dataclasses import replace

import pytest
import runs
import tiny
import tomli_w
import torch

import covey

SOLVED = [row | {"solution": row["answer"] * 4} for row in runs.ROWS]
ONE_PLAIN_STEP = {"steps": 1, "optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(out="run", data=SOLVED, rewards=(runs.digits,), resume=False, on_step=None, **sections):
        listed = [{"name": reward, "in_process": True} if callable(reward) else reward for reward in rewards]
        settings = runs.config(tiny_model, **sections)
        return covey.train(settings, data=data, rewards=listed, out=tmp_path / out, resume=resume, on_step=on_step)

    return run


def assert_textbook_step(run):
    """GRPO's gradient on the logged episodes, with every edited turn's ids made here from its messages."""
    model, tokenizer, loss = tiny.model(), tiny.tokenizer(), 0
    for episode in run.episodes:
        messages, logprobs = [{"role": "user", "content": episode["prompt"]}], []
        for turn in episode["turns"]:
            context = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            if "origin" in episode:  # a sampled reply may hold special tokens that its text does not show
                assert [t for t in turn["prompt_ids"] if t not in (0, 3)] == [t for t in context if t not in (0, 3)]
                assert tokenizer.decode(turn["response_ids"], skip_special_tokens=True) == turn["text"]
            logprobs.append(tiny.logprobs(model, turn["prompt_ids"], turn["response_ids"])[0])
            messages += [{"role": "assistant", "content": turn["text"]}, *turn.get("observation", ())]
        loss -= episode["advantage"] * torch.cat(logprobs).mean() / len(run.episodes)
    loss.backward()
    trained = runs.weights(run.model_path)
    assert run.metrics[0]["grad_norm"] > 0.1
    for name, weight in model.named_parameters():
        torch.testing.assert_close(trained[name], weight.detach() - weight.grad, atol=1e-5, rtol=0)


def test_hapo_trains_on_the_solution_and_reports_what_was_sampled(train):
    edited = train(algorithm={"preset": "hapo"}, train=ONE_PLAIN_STEP)
    plain = train("plain", train=ONE_PLAIN_STEP)
    assert (edited.metrics[0]["edited"], edited.metrics[0]["reward/mean"]) == (0.25, plain.metrics[0]["reward/mean"])
    for ours, sampled in zip(edited.episodes, plain.episodes, strict=True):
        if "origin" in ours:
            peers = [line["rewards"]["digits"] for line in plain.episodes if line["group"] == ours["group"]]
            assert (ours["origin"], ours["rewards"]) == ("demonstration", {"digits": 1})
            assert ours["turns"][0]["response_ids"] == [*tiny.tokenizer().encode(ours["answer"] * 4)[1:], tiny.END]
            assert sampled["rewards"]["digits"] == min(peers)
        else:
            assert ours["turns"] == sampled["turns"]
    assert_textbook_step(edited)


class Stumbles(covey.Environment):
    """The first reply fails."""

    instant, max_turns, turn = True, 3, 0

    def step(self, reply):
        self.turn += 1
        return covey.Step(f"seen {self.turn}", reward=self.random.random(), invalid=self.turn == 1)


def reworded(episode):
    return replace(episode, turns=(replace(episode.turns[0], text="new"), *episode.turns[1:]))


@pytest.mark.parametrize(("edit", "seen"), [("cleaner", "23"), (reworded, "123")])
def test_an_edited_episode_is_trained_on_in_its_new_context(train, edit, seen):
    sections = {"task": {"environment": Stumbles}, "algorithm": {"episode_edit": edit}, "train": ONE_PLAIN_STEP}
    run = train(rewards=["environment"], **sections)
    assert (run.metrics[0]["edited"], run.metrics[0]["turns/mean"]) == (1, 3)
    for episode in run.episodes:
        assert "".join(turn["observation"][0]["content"][-1] for turn in episode["turns"]) == seen
    assert_textbook_step(run)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": runs.ROWS}, "group_edit: hapo needs reference solutions.*task.response_column"),
        ({"rollout": {"max_new_tokens": 4}}, "the solution has 5 tokens, and rollout.max_new_tokens is 4"),
        ({"task": {"environment": Stumbles}, "data": runs.ROWS}, "hapo needs reference solutions.*expert"),
    ],
)
def test_hapo_without_solutions_is_refused_before_a_run_is_made(train, tmp_path, given, message):
    with pytest.raises(covey.InputError, match=message):
        train(algorithm={"preset": "hapo"}, **given)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"curriculum": lambda pool: [0, 9]}, r"returned \[0, 9\], not 2 indices from 0 to 8"),
        ({"curriculum": lambda pool: pool.problems[:2]}, "not 2 indices"),
        ({"group_edit": lambda group: group.episodes[1:]}, "not a list of 4 episodes"),
        ({"episode_edit": lambda episode: replace(episode, turns=())}, "not a covey.Episode with turns"),
    ],
)
def test_what_a_part_returns_is_checked(train, algorithm, message):
    with pytest.raises(covey.InputError, match=message):
        train(algorithm=algorithm)


def test_a_curriculum_chooses_within_each_sources_share(train, tiny_model, tmp_path):
    runs.write_project(tmp_path, tiny_model)
    sources = [{"train": str(tmp_path / f"{name}.jsonl"), "weight": n} for name, n in (("train", 1), ("test", 2))]
    by_step = {"curriculum": lambda pool: [pool.step] * pool.wanted}
    run = train(data=None, task={"sources": sources}, algorithm=by_step, rollout={"prompts": 3}, train={"steps": 2})
    prompts = [line["prompt"] for line in run.episodes[::4]]
    assert prompts == ["1+7=", "0+1=", "1+7=", "2+7=", "0+2=", "2+7="]


class EveryThird(covey.Filter):
    def __call__(self, group):
        self.state.setdefault("seen", torch.zeros(())).add_(1)
        return bool(self.state["seen"] % 3)


def test_parts_resume_with_the_state_of_the_saved_step(train):
    sections = {
        "algorithm": {"preset": "heapa", "filter": EveryThird},
        "rollout": {"max_new_tokens": 3},
        "train": {"steps": 5, "save_every": 3, "learning_rate": 1e-2},
    }
    whole = train("whole", **sections)
    with pytest.raises(KeyboardInterrupt):
        train(on_step=runs.stop_at_3, **sections)
    resumed = train(resume=True, **sections)
    assert whole.metrics[0]["reordered"] == 0 < whole.metrics[-1]["reordered"]
    assert resumed.episodes == whole.episodes
    assert runs.same_weights(resumed.model_path, whole.model_path)


def test_a_run_from_before_these_kinds_of_part_resumes(train):
    file = train(train={"steps": 1}).path / "config.toml"
    table = tomllib.loads(file.read_text())
    for kind in ("curriculum", "episode_edit", "group_edit"):
        del table["algorithm"][kind]
    file.write_text(tomli_w.dumps(table))
    assert len(train(resume=True, train={"steps": 2}).metrics) == 2
