"""Replies that fork and join: `threadweaver` and `dc-cot`, from the warm start to chat."""

import json
import urllib.request
from dataclasses import replace

import pytest
import replay
import runs
import tiny
import torch
from episodes import batch, group, of_lengths, turn
from rollout import toy_agents
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_mock import mock_server

import covey
from covey.algorithm.loss import with_shaping
from covey.lab_models.blank import save_blank_model
from covey.tasks.builtin.chains import Chains
from covey.training.console import Progress
from covey.training.sft import SFTDataset

WOVEN = [
    "<Parallel><Outlines><Outline>1</Outline><Outline>2</Outline></Outlines>",
    *("<Thread> 1:", "345</Thread>", "<Thread> 2:", "6</Thread>", "</Parallel>7"),
]
SPAWNED = [
    "<spawn_workers>",
    *("<worker_1>", "34</worker_1>", "<worker_2>", "5</worker_2>", "<worker_3>", "666</worker_3>"),
    *("</spawn_workers>", "7"),
]
TEXTS = {"threadweaver": "".join(WOVEN), "dc-cot": "".join(SPAWNED)}
PATHS = {"threadweaver": 9 + 4 + 3, "dc-cot": 1 + 4 + 2}  # before the fork, the longest thread, and after the join


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    save_blank_model(folder := tmp_path_factory.mktemp("blank"), TEXTS.values(), width=32, layers=1, seed=0)
    return str(folder)


@pytest.fixture(scope="module", params=TEXTS)
def warm(request, blank, tmp_path_factory):
    """A preset, and a run of `covey sft` that has learnt its one reply by heart."""
    rollout = {"prompts": 1, "max_new_tokens": 20}
    settings = runs.config(blank, algorithm={"preset": request.param}, rollout=rollout, train={"steps": 50})
    rows = [{"prompt": "go", "response": TEXTS[request.param]}]
    return request.param, covey.sft(
        settings | {"eval": {"every": 0, "temperature": 0}}, data=rows, out=tmp_path_factory.mktemp("warm")
    )


def pieces_in_sft(model, preset, response):
    config = covey.Config.read(runs.config(model, algorithm={"preset": preset}))
    dataset = SFTDataset(config, Progress(), [{"prompt": "go", "response": response}])
    decode = AutoTokenizer.from_pretrained(model).decode
    turns = dataset.example(*dataset.data.take(0, 1))
    return [(decode(t.prompt_ids).removeprefix("<|user|>go<|assistant|>"), decode(t.response_ids)) for t in turns]


def test_the_warm_start_isolates_threads_and_does_not_train_on_inserted_tags(blank):
    head, first, one, second, two, tail = WOVEN
    assert pieces_in_sft(blank, "threadweaver", "".join([head, "\n", first, one, "\n", second, two, tail])) == [
        ("", head),
        (head + first, one),
        (head + second, two),
        (head + first + one + second + two, tail + "<|end|>"),
    ]
    twice = pieces_in_sft(blank, "dc-cot", TEXTS["dc-cot"] * 2)
    assert twice[6] == (TEXTS["dc-cot"] + "<spawn_workers><worker_2>", "5</worker_2>")
    assert twice[-1] == ((TEXTS["dc-cot"] * 2)[:-1], "7<|end|>")
    assert pieces_in_sft(blank, "dc-cot", "345") == [("", "345<|end|>")]
    with pytest.raises(covey.InputError, match=r"data:1: .* should have '<worker_2>' at character 39"):
        pieces_in_sft(blank, "dc-cot", TEXTS["dc-cot"].replace("<worker_2>", ""))


def test_a_trained_run_forks_in_chat_evaluation_and_serving(warm):
    preset, run = warm
    with covey.chat(run, temperature=0) as chat:
        assert chat.send("go") == TEXTS[preset]
        [reply] = chat.turns
        chat.send("go")
    assert reply.critical_path == PATHS[preset] < len(reply.response_ids)
    later = chat.turns[0].prompt_ids
    assert later[: len(reply.prompt_ids + reply.reply_ids)] == reply.prompt_ids + reply.reply_ids

    test = [{"prompt": "og", "answer": "7"}]
    [line] = covey.evaluate(run, rewards=["length"], test=test).values()
    assert (line["critical_path"], line["forked"], line["length"]) == (PATHS[preset], 1, len(reply.response_ids))

    with covey.serve(run, temperature=0) as endpoint:
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "go"}]}).encode()
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            assert json.load(answer)["choices"][0]["message"]["content"] == TEXTS[preset]


@pytest.mark.parametrize("spare", [0, -1, -4])
def test_the_token_limit_is_on_the_critical_path(warm, spare):
    preset, run = warm
    limit = PATHS[preset] + spare
    [[reply]] = covey.generate(run, ["go"], temperature=0, max_new_tokens=limit)
    assert (reply.critical_path, reply.truncated) == (limit, spare < 0)


def test_a_forked_update_is_the_textbook_gradient_of_each_thread_in_its_own_context(warm, tmp_path):
    preset, start = warm
    model = str(start.model_path)
    rollout = {"max_new_tokens": 20, "temperature": 1.5, "group_size": 6}
    algorithm, rewards = {"preset": preset, "filter": "none"}, [{"name": runs.coin, "in_process": True}]
    settings = runs.config(model, algorithm=algorithm, rollout=rollout, rewards=rewards, train=replay.ONE_STEP)
    run = covey.train(settings, data=[{"prompt": "go"}], out=tmp_path)
    replay.assert_update_matches(run, model)
    turns = [episode["turns"][0] for episode in run.episodes]
    assert 0 < run.metrics[0]["forked"] <= sum("pieces" in each for each in turns) / 12
    paths = [each.get("critical_path", len(each["response_ids"])) for each in turns]
    assert run.metrics[0]["critical_path"] == pytest.approx(sum(paths) / 12)


class Pair(covey.Rollout):
    """Forks after two tokens, and one of the threads forks again."""

    second: str = "b"

    async def reply(self, draft):
        async def nested(thread):
            return thread.join(await thread.branch(2, max_tokens=2))

        draft = await draft.sample(max_tokens=2)
        threads = await covey.gather([draft.write("a").sample(max_tokens=3), nested(draft.write(self.second))])
        return await draft.join(threads).sample()


class Echo(covey.Environment):
    instant, max_turns = True, 2

    def step(self, reply):
        return covey.Step("ok", reward=sum(map(str.isdigit, reply)))


def test_changing_a_thread_leaves_its_siblings_log_probs_unchanged(tiny_model):
    def pieces(second):
        settings = runs.config(tiny_model, algorithm=covey.preset("grpo", rollout=Pair(second=second)))
        [[reply]] = covey.generate(covey.Config.read(settings), ["1+1="])
        assert (reply.critical_path, len(reply.response_ids)) == (2 + 3 + 1, 2 + 3 + 2 + 2 + 1)
        return reply.pieces

    one, other = pieces("b"), pieces("cd")
    assert one[1].response_ids == other[1].response_ids
    assert one[1].logprobs == pytest.approx(other[1].logprobs, abs=1e-6)
    assert one[-1].logprobs != other[-1].logprobs  # the join sees both
    model = AutoModelForCausalLM.from_pretrained(tiny_model).eval()
    for piece in other:
        expected = tiny.logprobs(model, piece.prompt_ids, piece.response_ids)[0]
        torch.testing.assert_close(torch.tensor(piece.logprobs), expected.detach().float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fast", [True, False])
def test_forks_work_in_every_turn_of_an_environment(fast, tiny_model, tmp_path):
    settings = runs.config(tiny_model, algorithm=covey.preset("grpo", rollout=Pair), train=replay.ONE_STEP)
    settings["model"]["fast_path"] = fast
    run = covey.train(settings, data=runs.ROWS, environment=Echo, out=tmp_path)
    replay.assert_update_matches(run, tiny_model)
    assert run.metrics[0]["turns/mean"] == 2 and run.metrics[0]["forked"] == 1


def test_an_agents_calls_fork(tiny_model, tmp_path):
    settings = runs.config(tiny_model, algorithm=covey.preset("grpo", rollout=Pair), train=replay.ONE_STEP)
    run = covey.train(settings, data=runs.ROWS, agent=toy_agents.branching, out=tmp_path)
    replay.assert_update_matches(run, tiny_model)
    assert run.metrics[0]["forked"] == 1


def test_a_vllm_server_samples_branches_and_threads(tiny_model, tmp_path):
    class Both(Pair):
        async def __call__(self, sampler):
            start = await sampler.draft().sample(max_tokens=1)
            return [await sampler.play(), await sampler.grade(await start.detach().branch(4))]

    with mock_server(tiny_model) as mock:
        engine = {"name": "vllm", "servers": [mock.url], "weights_folder": str(tmp_path / "weights")}
        sections = {"algorithm": covey.preset("grpo", rollout=Both), "engine": engine, "train": {"steps": 1}}
        run = covey.train(runs.config(tiny_model, rewards=["length"], **sections), data=runs.ROWS, out=tmp_path / "run")
    contexts = {tuple(context) for each in run.episodes for context, _ in replay.pieces_of(each["turns"][0])}
    assert len(contexts) > 16 and contexts <= set(mock.prompts)


def test_a_forked_run_with_a_critic_and_a_teacher_resumes_exactly(tiny_model, tmp_path):
    algorithm = covey.preset("ppo", rollout=Pair, distill=1.0)
    sections = {"algorithm": algorithm, "teacher": {"model": tiny_model}, "train": {"steps": 2, "save_every": 1}}
    settings = runs.config(tiny_model, rewards=[{"name": runs.digits, "in_process": True}], **sections)
    whole = covey.train(settings, data=runs.ROWS, out=tmp_path / "whole")
    assert abs(whole.metrics[0]["teacher_kl"]) < 1e-5  # so the teacher, too, saw each thread in its own context
    with runs.killed_after(1):
        covey.train(settings, data=runs.ROWS, out=tmp_path / "cut")
    runs.assert_same_run(covey.train(settings, data=runs.ROWS, out=tmp_path / "cut", resume=True), whole)


def forked(sequential, threads, closed=True):
    texts = ["<spawn_workers>", *(f"</worker_{i}>" * closed for i in range(len(threads))), "7"]
    whole = turn(response_ids=(5,) * (sequential + sum(threads)))
    pieces = tuple(replace(turn(), text=text) for text in texts)
    return replace(whole, pieces=pieces, overlapped=sum(threads) - max(threads))


def totals(preset, rewards, turns, limit=7500):
    return with_shaping(preset, batch(group(rewards, turns), max_length=limit)).total[0].tolist()


def test_threadweavers_worked_example():
    turns = [forked(100, [80, 20]), forked(100, [80, 20]), forked(10, [80, 80]), *of_lengths(200)]
    assert turns[0].critical_path == 180
    assert totals(covey.preset("threadweaver"), [1, 0, 1, 1], turns) == pytest.approx([1.05, 0, 1.1, 1])


def test_dc_cots_worked_example():
    algorithm, right = covey.preset("dc-cot"), forked(750, [4000, 3000, 10])
    turns = [right, right, forked(10, [5, 5, 5]), forked(10, [5, 5, 5], closed=False), *of_lengths(10)]
    assert totals(algorithm, [1, 0, 1, 1, 1], turns) == pytest.approx([0.95, 0, 1, 0.5, 0.5])
    assert algorithm.filter(group([1, 1], [right, right]))
    assert not algorithm.filter(group([0, 1, 1], [right, *turns[3:]]))


def test_the_overlong_penalty_measures_the_critical_path():
    turns = [forked(10, [60, 60]), forked(30, [60, 60])]
    assert totals(covey.preset("dapo"), [1, 1], turns, limit=100) == pytest.approx([1, 0.5])


def test_chains_are_right_and_their_splits_share_no_problem():
    task = Chains(steps=2, preamble=False)
    train, test = (task.rows(split) for split in ("train", "test"))
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in test}
    for row in test[:50]:
        assert row["answer"] == "".join(f"{(9 * int(x) + 28) % 100:02}" for x in row["prompt"].split())
