"""Whole runs through the Python API. Run by torchrun, on a folder that the test has prepared."""

import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import replay
import runs
from rollout import toy_agents
from vllm_mock import mock_server

import covey
from covey.utils.distributed import ranks_from_env

AS_ON_GPUS = {
    "model": {"precision": "bfloat16"},
    "train": {"activation_checkpointing": True},
    "critic": {"head": "gradient"},  # which has a gradient in the first step
}


def train(folder, name, steps, lora_rank=0, preset="evpo", changes=None, **options):
    """Three prompts a step, so that two ranks get unequal shares. The filter leaves some steps short of groups."""
    settings = runs.config(
        str(folder / "start"),
        algorithm={"preset": preset, "filter": {"name": "dynamic", "max_rounds": 2}, "kl": 0.1},
        rollout={"prompts": 3, "group_size": 2},
        train={"steps": steps, "learning_rate": 1e-3, "adam_eps": 1e-3},  # a smaller ε would magnify rounding
        eval={"every": 2, "samples": 2},
    )
    settings["model"]["lora_rank"] = lora_rank
    for section, changed in (changes or {}).items():
        settings[section] = settings.get(section, {}) | changed
    rewards = [{"name": f"{runs.__file__}:coin", "in_process": True}]
    given = {"data": runs.ROWS, "test": runs.TEST_ROWS, "rewards": rewards} | options
    return covey.train(settings, out=folder / name, resume=True, **given)


def edited(folder, name, **options):
    """With a curriculum and an edit. The weights stay, so that rounding cannot change a sample."""
    settings = runs.config(
        str(folder / "start"),
        task={"response_column": "answer"},
        algorithm={"preset": "hapo", "curriculum": "heapa"},
        rollout={"prompts": 3, "group_size": 2, "max_new_tokens": 3},
        train={"steps": 5, "save_every": 3, "learning_rate": 0},
    )
    rewards = [{"name": f"{runs.__file__}:digits", "in_process": True}]
    return covey.train(settings, out=folder / name, resume=True, data=runs.ROWS[:7], rewards=rewards, **options)


def distilled(folder, name, teacher=None):
    """With no reward, and groups of one."""
    settings = runs.config(
        str(folder / "start"),
        algorithm={"preset": "distill"},
        teacher=teacher or {"model": str(folder / "teacher"), "prompt_template": "{prompt}{hint}"},
        rollout={"prompts": 3, "group_size": 1, "temperature": 0.9},
        train={"steps": 2, "learning_rate": 1e-3, "adam_eps": 1e-3},
        eval={"every": 2, "samples": 2},
    )
    rows = [{"prompt": row["prompt"], "hint": row["answer"]} for row in (*runs.ROWS, *runs.TEST_ROWS)]
    return covey.train(settings, out=folder / name, data=rows[:9], test=rows[9:12])


def asynchronous(folder):
    """One rank's first group is slow until step 2 has ended. The run is interrupted after step 3, and resumed."""
    go_on = threading.Event()

    class Slow(covey.Environment):
        def step(self, reply):
            assert self.problem.id != "data:1" or go_on.wait(60)
            return covey.Step(done=True)

    def after(line):
        if line["step"] == 2:
            go_on.set()
        runs.stop_at_3(line)

    settings = runs.config(
        str(folder / "start"),
        task={"environment": Slow, "shuffle": False},
        rollout={"prompts": 3, "group_size": 2, "max_staleness": 2},
        train={"steps": 5},
        eval={"every": 4, "samples": 1},
    )
    rows, rewards = [{"prompt": f"{n}="} for n in range(20)], [{"name": f"{runs.__file__}:coin", "in_process": True}]
    given = {"out": folder / "asynchronous", "resume": True, "data": rows, "test": runs.TEST_ROWS, "rewards": rewards}
    with suppress(KeyboardInterrupt):
        covey.train(settings, on_step=after, **given)
    covey.train(settings, **given)


def with_agent(folder, name):
    settings = runs.config(str(folder / "start"), rollout={"prompts": 3}, train=replay.ONE_STEP)
    return covey.train(settings, out=folder / name, data=runs.ROWS, agent=toy_agents.branching)


def branched(folder, name, steps, preset):
    """Step 3 of `thinking-seeds` samples from the weights of step 0, and step 4 from those of step 3."""
    part = {"refresh": 3} if preset == "thinking-seeds" else {}
    changes = {"algorithm": {"rollout": part, "filter": "none"}, "eval": {"every": 0}}
    return train(folder, f"{preset}-{name}", steps, preset=preset, changes=changes)


def with_sets(folder, name, steps, preset):
    """Steps 1 and 3 of `r2po` train the head, and the others the model."""
    part = {"head_steps": 1, "model_steps": 1} if preset == "r2po" else {"opening": list("+abcdef"), "closing": ["x"]}
    changes = {"algorithm": {"adapters": part, "filter": "none"}, "eval": {"every": 0}, "rollout": {"group_size": 3}}
    return train(folder, f"{preset}-{name}", steps, preset=preset, changes=changes)


def with_scorer(folder, name, steps):
    scorer = {"hidden": 8, "weight": 0.5, "demonstrations": True}
    changes = {"algorithm": {"scorer": scorer}, "eval": {"every": 0}}
    return train(
        folder, f"repirl-{name}", steps, preset="repirl", changes=changes | {"task": {"response_column": "answer"}}
    )


def refusal(folder, name, **options):
    try:
        train(folder, name, 3, **options)
    except covey.InputError as error:
        (folder / f"{name}.{ranks_from_env().rank}.txt").write_text(str(error))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    train(folder, "two-then-one", 2)
    train(folder, "one-then-two", 4)
    train(folder, "lora", 4, lora_rank=2, preset="grpo")
    train(folder, "two", 4)
    distilled(folder, "taught")
    with_agent(folder, "agent")
    for preset in ("slate", "thinking-seeds"):
        for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
            branched(folder, name, steps, preset)
    for preset in ("dart", "r2po"):
        for name, steps in (("whole", 4), ("resumed", 1), ("resumed", 4)):
            with_sets(folder, name, steps, preset)
    for name, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        with_scorer(folder, name, steps)
    with mock_server(folder / "teacher") as server:
        assert server.scorer
        distilled(folder, "served", {"model": "tiny", "url": server.url, "prompt_template": "{prompt}{hint}"})
    train(folder, "as-on-gpus", 1, changes=AS_ON_GPUS)
    train(folder, "overlapping", 3, changes=AS_ON_GPUS | {"rollout": {"max_staleness": 1}})
    for steps in (2, 4):
        train(folder, "two-then-two", steps)
    if ranks_from_env().is_main:
        shutil.copytree(folder / "two-then-two", folder / "damaged")
        runs.flip_a_byte(folder / "damaged/checkpoints/step-000004/optimizer.00001-of-00002.safetensors")
    train(folder, "damaged", 4)
    with suppress(KeyboardInterrupt):
        edited(folder, "edited", on_step=runs.stop_at_3)
    edited(folder, "edited")
    asynchronous(folder)
    refusal(folder, "other-data", data=runs.ROWS[ranks_from_env().rank :])
