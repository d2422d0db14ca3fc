import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import covey


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_the_wheel_runs_the_quickstart_away_from_the_checkout(tiny_model, tmp_path):
    [wheel] = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert files_in(site / "covey") == files_in(Path(__file__).parents[1] / "src/covey")
    script = f"import covey.cli; assert covey.__file__.startswith({str(site)!r}); covey.cli.main()"
    arguments = ["train", f"model.name={tiny_model}", "train.steps=1", "task.test_size=4", "--out", "run"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, check=True)
    assert [line["step"] for line in covey.load_run(tmp_path / "run").evals] == [0, 1]


def test_the_constraints_pin_every_dependency_to_a_public_version():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    lines = (root / "constraints.txt").read_text().splitlines()[1:]
    pins = dict(re.fullmatch(r"([a-z0-9-]+)==([0-9a-z.]+)", line).groups() for line in lines)
    for needed in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["dev"]]):
        if needed.name != project["name"]:
            assert needed.specifier.contains(pins[canonicalize_name(needed.name)]), "run scripts/write_constraints.py"
