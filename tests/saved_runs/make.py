"""Make the runs that later versions have to open and resume: `PYTHONPATH=tests python tests/saved_runs/make.py`.

It refuses to replace a format's folder, which stands for users' runs. When the format changes, add another.
Until a format is released, delete its folder and make it again whenever the files change.
"""

import json
import shutil
import tempfile
from pathlib import Path

import tiny
from runs import command, write_project

import covey
from covey.run.reader import FORMAT

ROOT = "/project"
"""Stands in the saved files for the folder that they were made in."""

_COMMON = ["train.steps=2", "rollout.group_size=2", "eval.every=2", "eval.samples=2", "task.test_size=3"]
RUNS = {
    "full": [*_COMMON, "algorithm.preset=evpo", "algorithm.kl=0.1"],
    "lora": [*_COMMON, "model.lora_rank=2", "algorithm.curriculum=heapa"],
}


def rebased(source, target, old, new):
    """A copy of a folder, with one absolute path in place of another."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".lock", "README.md", "__pycache__"))
    for file in (
        *target.glob("*/config.toml"),
        *target.glob("*/run.json"),
        *target.glob("*/model/adapter_config.json"),
    ):
        file.write_text(file.read_text().replace(str(old), str(new)))
    return target


def main():
    with tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch) / "project").mkdir()
        tiny.save(project / "start", hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=4)
        file = write_project(project, "start", rewards=[{"name": "mine.py:coin", "in_process": True}])
        following = {}
        for name, settings in RUNS.items():
            assert command("train", file, *settings, "--out", project / name).exit_code == 0
            assert command("train", file, *settings, "train.steps=3", "--out", Path(scratch) / name).exit_code == 0
            episodes = covey.load_run(Path(scratch) / name).episodes
            following[name] = [line["problem_id"] for line in episodes if line["step"] == 3]
            info = json.loads((project / name / "run.json").read_text())
            info["hardware"]["platform"] = "Linux"
            (project / name / "run.json").write_text(json.dumps(info, indent=1) + "\n")
        (project / "problems-of-step-3.json").write_text(json.dumps(following, indent=1) + "\n")
        rebased(project, Path(__file__).parent / f"format-{FORMAT}", project, ROOT)


if __name__ == "__main__":
    main()
