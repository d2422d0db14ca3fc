"""Runs the pieces of the study that have no result yet, and saves each result as it comes: study.py OUT [PIECE ...]"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import covey
from covey.config.loading import configure
from covey.utils import plugins

HERE = Path(__file__).parent
ARMS, RATES, SEEDS = ("grpo", "distill"), ("3e-6", "1e-5", "3e-5"), (0, 1)
TUNING_SECONDS, SECONDS, VALIDATION_PROBLEMS = 30, 60, 128
TUNING_SEED = 100

Result = dict[str, Any]


def settings(*overrides: str) -> covey.Config:
    return configure(HERE / "sums.toml", overrides)


def train(out: Path, arm: str, rate: str, seed: int, seconds: float) -> Result:
    """Train until the steps have taken `seconds` of this process's CPU time. Loading and saving are not counted."""
    clock: list[float] = []

    def on_step(_: Result) -> None:
        clock.append(time.process_time())
        # The clock starts when step 1 ends, since that step follows loading. It counts as an average step.
        steps = len(clock)
        if steps > 1 and (clock[-1] - clock[0]) / (steps - 1) * (steps + 0.5) >= seconds:
            raise covey.Stop

    shutil.rmtree(out, ignore_errors=True)
    config = settings(f"algorithm.preset={arm}", f"train.learning_rate={rate}", f"seed={seed}")
    metrics = covey.train(config, out=out, on_step=on_step).metrics
    per_step = (clock[-1] - clock[0]) / (len(clock) - 1)
    curve = {"seconds": [per_step + now - clock[0] for now in clock], "accuracy": [m["accuracy"] for m in metrics]}
    return {"rate": rate, "training": curve}


def test(model: str, kl: bool = True) -> Result:
    sampled = covey.evaluate(settings(f"model.name={model}", *["teacher=false"] * (not kl)))["test"]
    greedy = covey.evaluate(settings(f"model.name={model}", "teacher=false", "eval.temperature=0"))["test"]
    return {"sampled": sampled["scores"], "greedy": greedy["scores"], "kl": sampled.get("teacher_kl", {}).get("scores")}


def tuning_run(out: Path, arm: str, rate: str) -> Result:
    result = train(out / "run", arm, rate, TUNING_SEED, TUNING_SECONDS)
    rows = plugins.load(f"{HERE}/task.py:Sums")().rows("validation")[:VALIDATION_PROBLEMS]
    config = settings(f"model.name={out}/run/model", "teacher=false", "eval.samples=2")
    return result | {"validation": covey.evaluate(config, test=rows)["test"]["avg"]}


def final_run(out: Path, arm: str, seed: int) -> Result:
    rate = max(RATES, key=lambda rate: json.loads((out / f"tune-{arm}-{rate}.json").read_text())["validation"])
    return train(out / "run", arm, rate, seed, SECONDS) | test(f"{out}/run/model")


def main(out: Path, names: list[str]) -> None:
    torch.set_num_threads(1)
    pieces: dict[str, Callable[[], Result]] = {
        **{f"tune-{arm}-{rate}": partial(tuning_run, out, arm, rate) for rate in RATES for arm in ARMS},
        "student": partial(test, settings().model.name),
        "teacher": partial(test, settings().teacher.model, kl=False),
        **{f"{arm}-{seed}": partial(final_run, out, arm, seed) for seed in SEEDS for arm in ARMS},
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in names or pieces:
        if not (file := out / f"{name}.json").exists():
            started = time.process_time()
            file.write_text(json.dumps(pieces[name]() | {"cpu_seconds": time.process_time() - started}))
            shutil.rmtree(out / "run", ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
