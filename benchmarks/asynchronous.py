"""Trained episodes per second, synchronous and asynchronous, where one episode in ten is ten times slower.

The environment sleeps. Each figure covers all the steps of a run, so it includes the time to fill the pipeline and to
empty it. The default model is tiny and random, so that the figures show the scheduling and not the processor.
"""

import argparse
import string
import tempfile
import time
from pathlib import Path
from statistics import fmean

import covey
from covey.lab_models.blank import save_blank_model

SLOW_SHARE, SLOWER_BY = 0.1, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model's name or folder, in place of the tiny one")
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2, 4], help="the limits to compare with 0")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long a quick episode's environment takes")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    args = parser.parse_args()

    class Sleeper(covey.Environment):
        def step(self, reply: str) -> covey.Step:
            time.sleep(args.seconds * (SLOWER_BY if self.random.random() < SLOW_SHARE else 1))
            return covey.Step(reward=self.random.random(), done=True)

    rows = [{"prompt": f"Count up from {number}."} for number in range(args.steps * args.prompts)]
    print("max_staleness  episodes/s  speed-up  mean staleness  oldest token  time at the limit")
    with tempfile.TemporaryDirectory() as folder:
        if (model := args.model) is None:
            save_blank_model(Path(model := f"{folder}/model"), [string.ascii_letters], width=64, layers=3, seed=0)
        rates = []
        for limit in (0, *args.staleness):
            rollout = {"prompts": args.prompts, "group_size": args.group_size, "max_new_tokens": 8}
            config = {
                "model": {"name": model},
                "rollout": rollout | {"max_staleness": limit},
                "train": {"steps": args.steps, "save_every": 0, "keep_checkpoints": 0},
                "eval": {"every": 0},
                "log": {"report": False},
            }
            lines = covey.train(config, data=rows, environment=Sleeper, out=f"{folder}/{limit}").metrics
            seconds = sum(line["time/step"] for line in lines)
            rates.append(sum(line["groups/trained"] for line in lines) * args.group_size / seconds)
            mean, oldest, waited = (
                [line.get(key, 0) for line in lines]
                for key in ("staleness", "staleness/max", "time/at_staleness_limit")
            )
            print(
                f"{limit:13}  {rates[-1]:10.1f}  {rates[-1] / rates[0]:7.2f}×  {fmean(mean):14.2f}  {max(oldest):12}  "
                f"{sum(waited) / seconds:17.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
