"""Time Covey's GRPO steps. Reads a job as JSON on stdin, and writes the result to the path given."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from workloads import GROUP_SIZE, IMAGE_PROCESSOR, LEARNING_RATE, MODEL, SEEING_MODEL, rows_of, text_hash

import covey


def groups_by_step(run: covey.Run) -> dict[int, list[dict]]:
    steps: dict[int, dict[int, dict]] = {}
    for episode in run.episodes:
        [turn], groups = episode["turns"], steps.setdefault(episode["step"], {})
        group = groups.setdefault(episode["group"], {"prompt": turn["prompt_ids"], "responses": []})
        group["responses"].append(turn["response_ids"])
    return {step: list(groups.values()) for step, groups in steps.items()}


class Measured(Exception):
    """Ends a run before it saves its weights, which takes long for a large model."""


def stop_when_measured(line: dict) -> None:
    if job.get("unsaved") and line["step"] == job["steps"]:
        raise Measured


job = json.load(sys.stdin)
group_size = job.get("group_size", GROUP_SIZE)
model = (
    {"name": SEEING_MODEL, "image_processor": IMAGE_PROCESSOR}
    if job.get("pictures")
    else {"name": job.get("model", MODEL)}
)
config = {
    "model": model | {"device": "cpu"},
    "task": {"shuffle": False},
    "rollout": {"prompts": job["prompts_per_step"], "group_size": group_size, "max_new_tokens": job["max_new_tokens"]},
    "train": {"steps": job["steps"] + job.get("unsaved", 0), "learning_rate": LEARNING_RATE, "save_every": 0},
    "eval": {"every": 0},
    "log": {"episodes": job["prompts_per_step"] * group_size, "report": False},
}
for section, settings in job.get("covey", {}).items():
    config[section] = config.get(section, {}) | settings
with tempfile.TemporaryDirectory() as folder:
    with contextlib.suppress(Measured):
        covey.train(config, data=rows_of(job), rewards=[text_hash], on_step=stop_when_measured, out=Path(folder, "run"))
    run = covey.load_run(Path(folder, "run"))
    groups = groups_by_step(run)
    steps = [
        {
            "step": line["time/step"],
            "sample": line["time/sample"],
            "learn": line["time/learn"],
            "tokens": line["tokens/sampled"],
            "groups": groups[line["step"]],
        }
        for line in run.metrics
    ]
Path(sys.argv[1]).write_text(json.dumps({"version": covey.__version__, "steps": steps}))
