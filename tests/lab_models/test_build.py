import random
from collections import Counter

import pytest
from runs import command
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey
from covey.config.loading import configure
from covey.lab_models.build import LAB_SPECS
from covey.rewards.grader import Grader
from covey.rewards.steps_to_one import check_steps
from covey.tasks.builtin.steps_to_one import StepsToOne
from covey.tasks.loading import load_data
from covey.types import Problem, Response

QUICK = ["train.steps=2", "rollout.prompts=4", "eval.every=0", "log.report=false"]


def test_a_lab_model_is_an_ordinary_model_that_its_config_trains(tmp_path):
    lab = tmp_path / "lab"
    built = command("lab", "tool-calls", *QUICK, "--out", lab)
    assert built.exit_code == 0 and "run.toml" in built.stdout
    model, tokenizer = AutoModelForCausalLM.from_pretrained(lab / "model"), AutoTokenizer.from_pretrained(lab / "model")
    assert model.num_parameters() < 1_000_000 and len(tokenizer) <= 512
    text = 'Pay Zoe 17 dollars.\n<think> {"a": [1]} </think>'
    assert tokenizer.decode(tokenizer.encode(text)) == text

    trained = command("train", lab / "run.toml", *QUICK, "--out", tmp_path / "run")
    assert trained.exit_code == 0 and covey.load_run(tmp_path / "run").info["path"] == "fast"

    (lab / "run.toml").write_text("# mine")
    assert covey.lab("tool-calls", overrides=QUICK, out=lab) == lab / "run.toml"
    assert (lab / "run.toml").read_text() == "# mine"
    assert "holds the lab model for tool-calls" in command("lab", "countdown", "--out", lab).stderr


@pytest.mark.parametrize(
    ("task", "reward", "share"),
    [("countdown", "countdown", 2 / 3), ("arithmetic", "math", 1), ("tool-calls", "tool-format", 1 / 4)],
)
def test_the_share_of_demonstrations_that_the_real_reward_passes(task, reward, share):
    recipe, rng = LAB_SPECS[task], random.Random(0)
    config = configure(recipe.warm_start())
    data = load_data(config.task, seed=0, rewards=config.rewards)
    responses = [
        Response(
            problem=Problem(id=p.id, prompt=p.prompt, answer=p.answer, columns=row, source=p.source),
            text=row["response"],
            token_ids=[],
        )
        for p in data.sample(300)
        for row in recipe.write(p.columns, rng)
    ]
    with Grader(data.rewards) as grader:
        scores = [row[reward] for row in grader.grade(responses, step=0, max_steps=1).rewards]
    assert scores.count(1) / len(scores) == pytest.approx(share, abs=0.06 * (share < 1))


def test_demonstrated_routes_are_valid_but_seldom_short_enough_on_the_hard_levels():
    rng, verdicts = random.Random(0), {7: Counter(), 13: Counter()}
    for problem in StepsToOne(levels=[7, 13]).rows("validation"):
        for row in LAB_SPECS["steps-to-one"].write(problem, rng):
            verdict = check_steps(row["response"], row["number"], row["limit"])
            assert ("solved" in row["response"]) == (verdict == "solved")
            verdicts[problem["level"]][verdict] += 1
    assert set(verdicts[7]) == set(verdicts[13]) == {"solved", "out of steps", "stopped early"}
    assert 0 < verdicts[13]["solved"] / verdicts[13].total() < 0.1 < 0.2 < verdicts[7]["solved"] / verdicts[7].total()


@pytest.mark.parametrize("task", ["frozenlake", "sokoban", "webshop"])
def test_demonstrations_of_an_environment_are_conversations_that_vary(task):
    recipe, rng = LAB_SPECS[task], random.Random(0)
    config = configure(recipe.warm_start())
    [problem] = load_data(config.task, seed=0, rewards=config.rewards).sample(1)
    conversations = [row["response"] for _ in range(30) for row in recipe.write(problem.columns, rng)]
    for messages in conversations:
        assert [m["role"] for m in messages] == ["assistant", "user"] * (len(messages) // 2) + ["assistant"]
    assert len({tuple(m["content"] for m in messages[::2]) for messages in conversations}) > 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["countdwn"], "did you mean 'countdown'"),
        (["model.name=gpt2"], "only these settings of the warm start"),
        ([], "not an empty"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("mine")
    result = command("lab", *arguments, "--out", tmp_path)
    assert result.exit_code == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
