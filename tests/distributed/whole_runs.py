"""Whole runs through the Python API. Run by torchrun, on a folder that the test has prepared."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import runs
from vllm_mock import mock_server

import covey
from covey.utils.distributed import ranks_from_env

AS_ON_GPUS = {
    "model": {"precision": "bfloat16"},
    "rollout": {"max_staleness": 1},
    "train": {"activation_checkpointing": True},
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
        settings[section] |= changed
    rewards = [{"name": f"{runs.__file__}:coin", "in_process": True}]
    given = {"data": runs.ROWS, "test": runs.TEST_ROWS, "rewards": rewards} | options
    return covey.train(settings, out=folder / name, resume=True, **given)


def edited(folder, name, max_staleness, **options):
    """With a curriculum and an edit. The weights stay, so that it does not matter which step's are sampled from."""
    settings = runs.config(
        str(folder / "start"),
        task={"response_column": "answer"},
        algorithm={"preset": "hapo", "curriculum": "heapa"},
        rollout={"prompts": 3, "group_size": 2, "max_new_tokens": 3, "max_staleness": max_staleness},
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
    with mock_server(folder / "teacher") as server:
        assert server.scorer
        distilled(folder, "served", {"model": "tiny", "url": server.url, "prompt_template": "{prompt}{hint}"})
    train(folder, "as-on-gpus", 3, changes=AS_ON_GPUS)
    for steps in (2, 4):
        train(folder, "two-then-two", steps)
    if ranks_from_env().is_main:
        shutil.copytree(folder / "two-then-two", folder / "damaged")
        runs.flip_a_byte(folder / "damaged/checkpoints/step-000004/optimizer.00001-of-00002.safetensors")
    train(folder, "damaged", 4)
    with suppress(KeyboardInterrupt):
        edited(folder, "edited", 1, on_step=runs.stop_at_3)
    edited(folder, "edited", 1)
    refusal(folder, "other-data", data=runs.ROWS[ranks_from_env().rank :])
