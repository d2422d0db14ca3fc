"""Distillation, against autograd on the textbook loss in plain transformers."""

import shutil
import statistics
from dataclasses import replace

import pytest
import runs
import tiny
import tiny_vision
import torch
from chat_server import failure
from rollout import toy_agents
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_mock import mock_server

import covey
from covey.algorithm.registry import PARTS
from covey.errors import EngineError
from covey.recall.plan import RecallSettings
from covey.reporting.terminal import describe_run
from covey.run.divergence import estimate_kl
from covey.teacher import server as teacher_server

PROMPTS = [{"prompt": f"{a}+{b}=", "hint": f"it is {a + b}"} for a in range(3) for b in range(3)]
TEST_PROMPTS = [{"prompt": f"{a}+7=", "hint": f"it is {a + 7}"} for a in range(12)]
DIGITS = [{"name": runs.digits, "in_process": True}]
HINT = "{prompt} {hint}"
RATE = 0.01
SGD = {"steps": 1, "optimizer": "sgd", "learning_rate": RATE, "max_grad_norm": 1e9}
TOKENIZER = tiny.tokenizer()


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1)


@pytest.fixture
def server(teacher, monkeypatch):
    monkeypatch.setattr(teacher_server, "RETRY_SECONDS", (0, 0))
    with mock_server(teacher) as mock:
        assert mock.scorer  # loaded here, and not by several of the server's threads at once
        mock.table = {"model": "tiny", "url": f"{mock.url}/v1"}
        yield mock


def settings(student, teacher, **sections):
    table = teacher if isinstance(teacher, dict) else {"model": str(teacher)}
    return runs.config(student, **{"algorithm": {"preset": "distill"}, "teacher": table} | sections)


def train(out, student, teacher, data=PROMPTS, options=None, **sections):
    given = {"data": data, "test": TEST_PROMPTS} | (options or {})
    return covey.train(settings(student, teacher, **sections), out=out, **given)


class Chatty(covey.Environment):
    instant, max_turns = True, 3

    def reset(self):
        return "go"

    def step(self, reply):
        return covey.Step("go on", reward=runs.digits([reply])[0])


def assert_textbook_update(
    run, student, teacher, extra=lambda line: 0.0, weight=1.0, sampled_at=1.0, at=1.0, shown=None
):
    """The loss is the mean over tokens of −stop_grad(extra + weight·(log p_teacher − log p_student))·log p_student."""
    model, scorer = (AutoModelForCausalLM.from_pretrained(folder) for folder in (student, teacher))
    losses, ratios = [], []
    for line in run.episodes:
        for turn in line["turns"]:
            prompt, response = turn["prompt_ids"], turn["response_ids"]
            with torch.no_grad():
                theirs = tiny.logprobs(scorer, shown(line, prompt) if shown else prompt, response, at)[0]
                ratios.append(theirs - tiny.logprobs(model, prompt, response, at)[0])
            losses.append(-(extra(line) + weight * ratios[-1]) * tiny.logprobs(model, prompt, response, sampled_at)[0])
    torch.cat(losses).mean().backward()
    trained = dict(AutoModelForCausalLM.from_pretrained(run.model_path).named_parameters())
    expected = torch.cat([weights.grad.flatten() for weights in model.parameters()])
    actual = torch.cat([(start - trained[name]).flatten() / RATE for name, start in model.named_parameters()])
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert run.metrics[0]["teacher_kl"] == pytest.approx(-torch.cat(ratios).mean().item(), rel=1e-4)


def with_hint(line, prompt):
    """The tiny tokenizer has a token per character, so the hint goes in right after the row's first "="."""
    hint = next(row["hint"] for row in PROMPTS if row["prompt"] == line["prompt"])
    cut = prompt.index(tiny.PIECES.index("=")) + 1
    return [*prompt[:cut], *TOKENIZER.encode(f" {hint}", add_special_tokens=False), *prompt[cut:]]


@pytest.mark.parametrize(("group_size", "fast_path"), [(1, True), (4, True), (4, False)])
def test_the_update_without_a_reward(tiny_model, teacher, tmp_path, group_size, fast_path):
    sections = {"rollout": {"group_size": group_size}, "train": SGD | {"micro_batch_tokens": 24}}
    config = settings(tiny_model, teacher, **sections) | {"model": {"name": tiny_model, "fast_path": fast_path}}
    run = covey.train(config, data=PROMPTS, out=tmp_path)
    assert [line["rewards"] for line in run.episodes] == [{}] * 2 * group_size
    assert_textbook_update(run, tiny_model, teacher)


@pytest.mark.parametrize("at", [1.0, 2.0])
def test_the_models_are_compared_at_the_teachers_temperature(tiny_model, teacher, tmp_path, at):
    run = train(tmp_path, tiny_model, {"model": teacher, "temperature": at}, rollout={"temperature": 0.7}, train=SGD)
    assert_textbook_update(run, tiny_model, teacher, sampled_at=0.7, at=at)


@pytest.mark.parametrize("reward", [runs.digits, lambda completions, **_: [1.0] * len(completions)])
def test_it_adds_to_grpo_even_where_a_groups_rewards_are_equal(tiny_model, teacher, tmp_path, reward):
    algorithm = {"preset": "grpo", "distill": 0.3, "objective": {"aggregation": "token-mean"}}
    rewards = [{"name": reward, "label": "r", "in_process": True}]
    run = train(tmp_path, tiny_model, teacher, algorithm=algorithm, rewards=rewards, train=SGD)

    def grpo(line):
        group = [other["rewards"]["r"] for other in run.episodes if other["group"] == line["group"]]
        return (line["rewards"]["r"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)

    assert_textbook_update(run, tiny_model, teacher, extra=grpo, weight=0.3)
    assert not run.findings


@pytest.mark.parametrize("preset", ["gdpo", "ppo"])
def test_it_adds_to_other_advantages(tiny_model, teacher, tmp_path, preset):
    """Their own advantages come from a run without the teacher, which samples the same first batch."""
    algorithm = {"preset": preset, "objective": {"aggregation": "token-mean"}}
    sections = {"rewards": [*DIGITS, {"name": runs.coin, "in_process": True}], "train": SGD}
    sections["critic"] = {"warmup_steps": 0}
    alone = train(tmp_path / "alone", tiny_model, teacher, algorithm=algorithm, **sections)
    run = train(tmp_path / "both", tiny_model, teacher, algorithm=algorithm | {"distill": 0.5}, **sections)
    own = iter(torch.tensor(line["advantage"]).squeeze(0) for line in alone.episodes)
    assert_textbook_update(run, tiny_model, teacher, extra=lambda _: next(own), weight=0.5)


@pytest.mark.parametrize("environment", [None, Chatty])
def test_self_distillation_shows_only_the_teacher_the_column(tiny_model, tmp_path, environment):
    table = {"model": tiny_model, "prompt_template": HINT}
    run = train(tmp_path, tiny_model, table, train=SGD, options={"environment": environment})
    assert {len(line["turns"]) for line in run.episodes} == {3 if environment else 1}
    assert not any("it is" in TOKENIZER.decode(line["turns"][0]["prompt_ids"]) for line in run.episodes)
    assert_textbook_update(run, tiny_model, tiny_model, shown=with_hint)


def without_a_reward(problem, endpoint):
    toy_agents.chat(endpoint, toy_agents.user("hi"))
    toy_agents.chat(endpoint, toy_agents.user(problem.columns["hint"]))


def test_an_agent_needs_no_reward_either(tiny_model, teacher, tmp_path):
    rows = [{"hint": row["hint"]} for row in (*PROMPTS, *TEST_PROMPTS)]
    options, sections = {"agent": without_a_reward, "test": rows[-3:]}, {"eval": {"every": 1, "samples": 1}}
    run = train(tmp_path, tiny_model, teacher, rows[:2], options, train=SGD, **sections)
    assert {len(line["turns"]) for line in run.episodes} == {2}
    assert_textbook_update(run, tiny_model, teacher)
    assert "does not show whether the responses are better" in describe_run(run)


@pytest.mark.parametrize("environment", [None, Chatty])
def test_a_server_gives_the_same_update(tiny_model, teacher, server, tmp_path, environment):
    table = server.table | {"prompt_template": HINT}
    run = train(tmp_path, tiny_model, table, train=SGD, options={"environment": environment})
    assert_textbook_update(run, tiny_model, teacher, shown=with_hint)
    turns = sum(len(line["turns"]) for line in run.episodes)
    assert server.routes.count("/v1/completions") - 1 <= turns - bool(environment)  # a turn that grows is sent once


REFUSED = {
    "grpo": {"lpo-forward", "lpo-reverse", "lpo-pointwise", "tpo"},
    "distill": {"lpo-forward", "lpo-reverse", "lpo-pointwise", "tpo", "overlong", "dynamic", "heapa", "hapo"},
}
ON_REWARDS = {("rollout", "slate"), ("shaping", "threadweaver"), ("shaping", "dc-cot"), ("filter", "dc-cot")}
ON_REWARDS |= {("adapters", "r2po"), ("scorer", "repirl")}


@pytest.mark.parametrize("preset", REFUSED)
def test_it_combines_with_every_part_or_gives_the_reason(preset):
    for kind, name in ((kind, name) for kind, names in PARTS.items() for name in names):
        parts = {"distill": 1, kind: name} | ({"rollout": name} if name in ("threadweaver", "dc-cot") else {})
        if name in REFUSED[preset] or (preset == "distill" and (kind, name) in ON_REWARDS):
            with pytest.raises(covey.InputError, match=f"{name} (ranks whole responses|works on the rewards)"):
                covey.preset(preset, **parts)
        else:
            assert covey.preset(preset, **parts).needs("teacher_logprobs")


def test_a_stale_batch_is_compared_with_the_learners_own_log_probs(tiny_model, teacher, tmp_path):
    sections = {"rollout": {"max_staleness": 1}, "train": {"steps": 2, "save_every": 1, "keep_checkpoints": 2}}
    run = train(tmp_path / "run", tiny_model, teacher, **sections)
    covey.export(run, tmp_path / "first", step=1)
    student, scorer = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "first", teacher))
    assert run.metrics[1]["sampler_gap"] > 0.01
    for line in (line for line in run.episodes if line["step"] == 2):
        ids = line["turns"][0]["prompt_ids"], line["turns"][0]["response_ids"]
        expected = tiny.logprobs(scorer, *ids)[0] - tiny.logprobs(student, *ids)[0]
        assert line["advantage"][0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_tokens_that_an_edit_wrote_get_nothing_from_the_teacher(tiny_model, teacher, tmp_path):
    sections = {"task": {"response_column": "answer"}, "train": SGD}
    alone = train(tmp_path / "a", tiny_model, teacher, runs.ROWS, algorithm={"preset": "hapo"}, **sections)
    run = train(tmp_path / "b", tiny_model, teacher, runs.ROWS, algorithm={"preset": "hapo", "distill": 1}, **sections)
    pairs = zip(run.episodes, alone.episodes, strict=True)
    unchanged = [set(ours["advantage"][0]) == {theirs["advantage"]} for ours, theirs in pairs]
    assert any(unchanged)
    assert unchanged == [line.get("origin") == "demonstration" for line in run.episodes]


def test_a_teacher_sees_the_students_images(seeing_model, teacher, tmp_path):
    """The teacher is the student itself, so it agrees only if it has the same images."""
    rows = [{"prompt": "what is it", "image": tiny_vision.random_image(seed).open()} for seed in range(2)]
    config = settings(seeing_model(), seeing_model(), train=SGD)
    assert abs(covey.train(config, data=rows, out=tmp_path / "run").metrics[0]["teacher_kl"]) < 1e-5
    with pytest.raises(covey.InputError, match="does not encode images as"):
        covey.train(
            settings(seeing_model(), _text_only(seeing_model(), teacher, tmp_path)), data=rows, out=tmp_path / "no"
        )


def _text_only(seeing, teacher, folder):
    AutoTokenizer.from_pretrained(seeing).save_pretrained(copy := shutil.copytree(teacher, folder / "text"))
    return copy


def test_a_teacher_in_4_bits(tiny_model, teacher, tmp_path):
    pytest.importorskip("bitsandbytes")
    kls = [
        train(tmp_path / quantize, tiny_model, {"model": teacher, "quantize": quantize}, train=SGD).metrics[0][
            "teacher_kl"
        ]
        for quantize in ("none", "nf4")
    ]
    assert kls[0] != kls[1] == pytest.approx(kls[0], rel=0.2)


def test_a_teacher_padded_to_a_larger_vocabulary(tiny_model, tmp_path):
    padded = tiny.save(tmp_path / "padded", seed=1, vocab_size=64)
    assert_textbook_update(train(tmp_path / "run", tiny_model, padded, train=SGD), tiny_model, padded)


@pytest.mark.parametrize("served", [False, True])
def test_an_id_that_the_teacher_lacks_is_hidden_from_it_and_penalised(teacher, server, tmp_path, served):
    padded = tiny.save(tmp_path / "padded", vocab_size=64)
    run = train(tmp_path / "run", padded, server.table if served else teacher, train=SGD)
    student, scorer = (AutoModelForCausalLM.from_pretrained(folder) for folder in (padded, teacher))
    unknown = 0
    for line in run.episodes:
        prompt, response = line["turns"][0]["prompt_ids"], line["turns"][0]["response_ids"]
        known = [token for token in response if token < len(tiny.PIECES)]
        scores = iter(tiny.logprobs(scorer, prompt, known)[0].tolist() if known else ())
        theirs = torch.tensor([next(scores) if token in known else -100.0 for token in response])
        expected = theirs - tiny.logprobs(student, prompt, response)[0]
        assert line["advantage"][0] == pytest.approx(expected.tolist(), abs=1e-4)
        unknown += len(response) - len(known)
    assert unknown


def test_a_teacher_with_another_template_is_shown_the_students_ids(tiny_model, teacher, tmp_path, capsys):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{% for", "s:be brief<end>{% for"))
    assert_textbook_update(train(tmp_path / "run", tiny_model, other, train=SGD), tiny_model, other)
    assert "where its own chat template has '<s>s:be brief" in capsys.readouterr().err


def test_a_teacher_that_fails_its_self_check_takes_the_plain_path(tiny_model, teacher, tmp_path, monkeypatch, capsys):
    from covey.model.policy import FastPolicy

    def faulty(self, hidden):
        return 1.1 * hidden if self.causal_lm.config.model_type == "qwen3" else hidden

    monkeypatch.setattr(FastPolicy, "head_inputs", faulty)
    run = train(tmp_path, tiny_model, teacher, train=SGD)
    assert "The teacher takes the plain path" in capsys.readouterr().err
    assert run.info["path"] == "fast"
    assert_textbook_update(run, tiny_model, teacher)


EVALUATED = {
    "rollout": {"prompts": 4, "group_size": 8},
    "eval": {"every": 8, "samples": 8},
    "train": {"steps": 8, "save_every": 4, "keep_checkpoints": 2},
}


@pytest.fixture(scope="module")
def finished(tiny_model, teacher, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), tiny_model, teacher, log={"report": True}, **EVALUATED)


def test_a_run_without_a_reward_is_judged_by_its_kl(finished):
    first, last = (line["teacher_kl"] for line in (finished.evals[0], finished.evals[-1]))
    assert last["change"]["avg"] == pytest.approx(last["avg"] - first["avg"])
    assert last["change"]["interval"][1] < 0
    assert [finding.kind for finding in finished.findings] == ["cut-off"]  # a random teacher seldom stops
    for text in (describe_run(finished), (finished.path / "report.html").read_text()):
        assert "Closer to the teacher: -" in text
        assert "does not show whether the responses are better" in text
        assert f"{last['avg']:.3f}" in text
        assert not any(word in text for word in ("Better:", "Held-out accuracy", "not graded", "Not graded"))
    assert "Held-out KL to the teacher" in text


def test_a_comparison_calls_the_kl_by_its_name(tiny_model, teacher, finished, tmp_path):
    other = train(tmp_path / "other", tiny_model, teacher, **EVALUATED | {"train": {"steps": 1}})
    shown = runs.command("compare", finished.path, other.path, "--out", tmp_path / "compared").stdout
    for text in (shown, (tmp_path / "compared/report.html").read_text()):
        assert "KL to the teacher" in text and "Held-out score" not in text


def test_eval_of_a_run_repeats_its_kl_whatever_the_sampling(finished):
    assert covey.evaluate(finished, test=TEST_PROMPTS)["test"]["teacher_kl"]["scores"] == pytest.approx(
        finished.evals[-1]["teacher_kl"]["scores"], abs=1e-4
    )
    config = finished.config
    config["model"]["name"], config["eval"]["temperature"] = str(finished.model_path), 0
    greedy = covey.evaluate(config, test=TEST_PROMPTS)["test"]
    assert greedy["teacher_kl"]["avg"] == pytest.approx(finished.evals[-1]["teacher_kl"]["avg"], abs=1e-4)


def test_the_interval_covers_the_exact_kl(tiny_model, teacher):
    config = settings(tiny_model, teacher, rollout={"max_new_tokens": 1}, eval={"samples": 64})
    kl = covey.evaluate(config, test=TEST_PROMPTS)["test"]["teacher_kl"]
    prompts = [torch.tensor([TOKENIZER.encode(f"u:{row['prompt']}<end>a:")]) for row in TEST_PROMPTS]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (tiny_model, teacher)]
    pairs = ([torch.distributions.Categorical(logits=model(ids).logits[0, -1]) for model in models] for ids in prompts)
    expected = statistics.mean(torch.distributions.kl_divergence(*pair).item() for pair in pairs)
    assert expected / 2 < kl["interval"][0] < expected < kl["interval"][1] < 1.5 * expected


def test_the_estimate_is_a_ratio_of_sums_with_the_delta_methods_interval():
    estimate = estimate_kl([1.0, 6.0, 1.0], [2, 4, 10])
    error = (sum(residual**2 for residual in (0, 4, -4)) / (3 * 2)) ** 0.5 / (16 / 3)
    assert estimate["avg"] == 0.5
    assert estimate["interval"] == pytest.approx(stats.t.interval(0.95, 2, 0.5, error))


def test_answers_give_an_accuracy_that_is_not_trained_on(tiny_model, teacher, finished, tmp_path):
    run = train(tmp_path, tiny_model, teacher, runs.ROWS, {"test": runs.TEST_ROWS}, **EVALUATED)
    assert runs.same_weights(run.model_path, finished.model_path)
    assert run.evals[-1]["rule"]["reward"] == "math"
    assert "Closer to the teacher" in describe_run(run)
    assert [finding.kind for finding in run.findings] == ["cut-off"]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "1+1=", "answer": "2"}, {"prompt": "1+2="}],
        [{"prompt": "hi", "data_source": "my-chats"}],
        [{"messages": [{"role": "user", "content": "1+1="}, {"role": "assistant", "content": "2"}]}],
    ],
)
def test_rows_that_cannot_all_be_graded_get_no_reward(tiny_model, teacher, tmp_path, rows):
    assert train(tmp_path, tiny_model, teacher, rows, train=SGD).episodes[0]["rewards"] == {}


def test_the_best_step_is_the_one_with_the_lowest_kl(tiny_model, teacher, tmp_path):
    sections = {"eval": {"every": 2, "samples": 1}, "train": {"steps": 4, "keep_best": True}}
    run = train(tmp_path, tiny_model, teacher, **sections)
    kls = {line["step"]: line["teacher_kl"]["avg"] for line in run.evals if line["set"] == "validation"}
    assert run.best_step == min(kls, key=kls.get) != max(kls, key=kls.get)


def test_a_resume_is_exact_and_notices_another_teacher(tiny_model, teacher, finished, tmp_path):
    own, resume = shutil.copytree(teacher, tmp_path / "teacher"), {"resume": True}
    with runs.killed_after(6):
        train(tmp_path / "run", tiny_model, own, **EVALUATED)
    tiny.save(own, "qwen3", seed=2)
    with pytest.raises(covey.InputError, match="is not the teacher that the run"):
        train(tmp_path / "run", tiny_model, own, options=resume, **EVALUATED)
    shutil.copytree(teacher, own, dirs_exist_ok=True)
    runs.assert_same_run(train(tmp_path / "run", tiny_model, own, options=resume, **EVALUATED), finished)


def test_a_teacher_may_be_a_step_of_a_run(tiny_model, finished, tmp_path):
    run = train(tmp_path / "run", tiny_model, f"{finished.path}@4", train=SGD)
    assert run.config["teacher"]["model"] == str(finished.path / "models/step-000004")
    assert_textbook_update(run, tiny_model, covey.export(finished, tmp_path / "step", step=4))


def test_the_dry_run_counts_a_local_teacher(tiny_model, teacher):
    from covey.training.dry_run import dry_run

    result = dry_run(covey.Config.read(settings(tiny_model, teacher, eval={"every": 2})), data=PROMPTS)
    weights = AutoModelForCausalLM.from_pretrained(teacher).num_parameters()
    assert result.memory.always["teacher"] == 4 * weights
    assert result.trial.constant_groups == 0


def test_micro_batches_leave_room_for_a_teachers_pass():
    from covey.learner.budget import MemoryBudget
    from covey.model.footprint import ModelFootprint
    from covey.model.support import as_policy

    small = ModelFootprint.of(as_policy(tiny.model(), True)[0])
    wide, config = replace(small, scratch=2**20), covey.Config().train
    alone, beside = (MemoryBudget(small, config, torch.device("cpu"), 2**30, each).size for each in ([], [wide]))
    assert beside.ceiling * wide.scratch < 2**30 < alone.ceiling * wide.scratch


def test_a_server_is_retried_and_an_outage_loses_no_step(tiny_model, server, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "k3y-of-the-teacher")
    table = server.table | {"api_key_env": "TEACHER_KEY"}
    server.fail("/v1/completions", lambda: "drop", times=2, after=3)
    whole = train(tmp_path / "whole", tiny_model, table)
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer k3y-of-the-teacher"}

    def go_down(line):
        server.fail("/v1/completions", lambda: failure(503, "busy for k3y-of-the-teacher"), times=10**6)

    with pytest.raises(EngineError, match=r"busy for <redacted>.*last of 3 tries\nStep 1 is saved"):
        train(tmp_path / "run", tiny_model, table, options={"on_step": go_down}, log={"report": True})
    server.fault, scorer, server.scorer = lambda *_: None, server.scorer, tiny.model("qwen3", seed=2)
    with pytest.raises(covey.InputError, match="is not the teacher that the run"):
        train(tmp_path / "run", tiny_model, table, options={"resume": True})
    server.scorer = scorer
    runs.assert_same_run(train(tmp_path / "run", tiny_model, table, options={"resume": True}), whole)
    assert not any(b"k3y-of" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_requests_run_side_by_side_up_to_the_limit(tiny_model, server, tmp_path):
    from threading import Barrier

    together = Barrier(4, timeout=20)
    server.fail("/v1/completions", lambda: together.wait() and None, times=4, after=1)
    train(tmp_path, tiny_model, server.table | {"concurrency": 4}, train=SGD)
    assert not together.broken


@pytest.fixture
def refused(tiny_model, tmp_path, monkeypatch):
    """Checks that a run is refused before any weights load, and leaves no folder."""

    def check(message, teacher, **sections):
        monkeypatch.setattr("covey.model.support.load_model", None)
        with pytest.raises(covey.InputError, match=message):
            train(tmp_path / "run", tiny_model, teacher, **sections)
        assert not (tmp_path / "run").exists()

    return check


def other_tokenizer(kind, monkeypatch):
    if kind == "swapped":
        monkeypatch.setattr(tiny, "PIECES", [*tiny.PIECES[:-2], *tiny.PIECES[:-3:-1]])
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"] * (kind == "extended"))
    return tokenizer


@pytest.mark.parametrize("kind", ["swapped", "extended"])
def test_another_tokenizer_is_refused(refused, teacher, server, tmp_path, monkeypatch, kind):
    server.tokenizer = other_tokenizer(kind, monkeypatch)
    server.tokenizer.save_pretrained(other := shutil.copytree(teacher, tmp_path / "other"))
    for table in (other, server.table):
        refused("teacher.model: .* have different tokenizers", table)


def test_a_teacher_that_ends_replies_otherwise_needs_a_stop_string(refused, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "generation_config.json").write_text('{"eos_token_id": [1, 3]}')
    refused(r"would learn to run on; set rollout.stop = \['<unk>'\]", other)


def test_a_server_that_does_not_suit_is_refused(refused, server):
    refused("has an unknown model 'tinny'; did you mean 'tiny'", server.table | {"model": "tinny"})
    refused("teacher.temperature: vLLM scores", server.table | {"temperature": 2})
    server.context = 16
    refused("the teacher can score 15 tokens", server.table)
    server.model["logprobs_mode"] = "raw_logits"
    refused("gives logits for log-probs", server.table)
    server.fail("/v1/models", lambda: failure(401))
    refused(r"401.*put its key in \$VLLM_API_KEY", server.table)


def test_what_cannot_work_is_refused_with_the_reason(refused, teacher):
    refused("teacher.prompt_template: unknown column 'hnit'", {"model": teacher, "prompt_template": "{prompt}{hnit}"})
    refused("the teacher can score 128 tokens", {"model": teacher, "prompt_template": "{hint}" * 20})
    refused("an agent writes", {"model": teacher, "prompt_template": HINT}, options={"agent": without_a_reward})
    refused("nothing would be learnt", teacher, algorithm={"preset": "distill", "distill": 0})
    refused("no answer in any usual column", teacher, algorithm={"preset": "grpo", "distill": 1})
    with pytest.raises(covey.InputError, match=r"teacher\.model: is required"):
        covey.Config.read({"algorithm": "distill"})
    with pytest.raises(covey.InputError, match=r"its \[teacher\] only labels conversations"):
        RecallSettings.read({"algorithm": {"distill": 0.5}, "teacher": {"model": teacher}})
