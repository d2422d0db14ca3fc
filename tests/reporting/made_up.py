"""Run folders and comparisons made up without a model, and a way to read their pages back."""

import json
import random
import re
from html import unescape
from statistics import fmean

import tomli_w

from covey.comparison import results
from covey.run.reader import load_run

K = 4


def metrics(step, **changes):
    noise = random.Random(step).random
    right = 0.2 + 0.5 * step / (step + 30) + 0.2 * noise()
    line = {"step": step, "reward/mean": right + 0.5, "reward/right": right, "reward/tidy": 0.4 + 0.2 * noise()}
    line |= {"accuracy": right, "entropy": 1 + noise() / 9, "grad_norm": 1 + noise(), "length/mean": 9 + noise()}
    line |= {"truncated": 0.0, "groups/constant": 0.25, "answers/distinct": 0.75, "loss": 0.0}
    line |= {"advantages/summed": 2 + noise(), "advantages/decoupled": 3 + noise()}
    return line | {"time/step": 3.5, "time/sample": 2.0, "time/grade": 0.5, "time/learn": 1.0} | changes


def evaluation(step, outcomes=((0, 1, 0, 0), (1, 1, 0, 1), (0, 0, 0, 0)), difficulty=None, mean=False, **changes):
    scores = [fmean(graded) if (graded := [o for o in own if o is not None]) else None for own in outcomes]
    avg = fmean(score for score in scores if score is not None)
    line = {"step": step, "set": "test", "avg": avg, "interval": [avg - 0.1, avg + 0.1], "scores": scores}
    line |= {"pass_at": None if mean else {"1": avg, "2": 0.5, "4": 0.75}}
    line |= {"pass_at_interval": None if mean else {"1": line["interval"], "2": [0.4, 0.6], "4": [0.7, 0.8]}}
    line |= {"rule": {"reward": "right", "at_least": 1.0, "mean": mean}, "rewards": {"right": avg, "tidy": 0.5}}
    line |= {"problems": len(outcomes), "samples": len(outcomes[0]), "ungraded": 0, "truncated": 0.0, "length": 9.0}
    line |= {"change": {"avg": 0.25, "interval": [0.1, 0.4]} if step else None, "distinct_answers": 0.6}
    rewards = {"right": scores, "tidy": [0.5] * len(scores)}
    by_problem = {"outcomes": outcomes, "length": [9] * len(scores), "rewards": rewards, "difficulty": difficulty}
    line["example"] = {"prompt": "1+1=", "response": "2", "outcome": outcomes[0][0], "truncated": False}
    return line | {"by_problem": by_problem, "fingerprint": "abc"} | changes


def group(step, text=None, number=0, tokens=3, **changes):
    for place in range(K):
        turn = {"prompt_ids": [1, 2], "response_ids": [7] * tokens, "text": text or f"response {place} of step {step}"}
        yield {
            "step": step,
            "group": number,
            "problem_id": f"train:{step}",
            "source": "train",
            "prompt": f"prompt of step {step}",
            "answer": "42",
            "turns": [turn | {"truncated": False}],
            "rewards": {"right": float(place == 2), "tidy": 0.5},
            "outcome": float(place == 2),
            "advantage": 1.5 if place == 2 else -0.5,
        } | changes


def lake(column):
    return "\n".join(["".join("P" if place == column else "_" for place in range(4)), "_O_O", "___O", "O__G"])


def played(step, said=lake, **changes):
    """Episodes of 3, 2, 1 and no turns. The second opens with an invalid action, and the last failed."""
    for place, episode in enumerate(group(step)):
        turns = [
            episode["turns"][0]
            | {"text": f"move {n}", "observation": [{"role": "user", "content": said(n)}]}
            | {"rewards": {"right": float(n == 3)}, "invalid": (place, n) == (1, 1)}
            for n in range(1, 4 - place)
        ]
        yield episode | {
            "opening": [{"role": "user", "content": said(0)}],
            "turns": turns,
            "ending": ["done", "turns", "tokens", "failed"][place],
            "rewards": {"right": [1.0, 0.0, 0.0, None][place]},
            "outcome": [1.0, 0.0, 0.0, None][place],
            "advantage": [[n - place, n - place + 1.0] for n in range(len(turns))] or None,
            "values": [[0.25, 0.5 * n + 0.25] for n in range(len(turns))],
            "gate": True,
            **changes,
        }


def gated(step, gate, **changes):
    critic = {"critic/gate": gate, "critic/explained_variance": 0.25, "critic/loss": 1 / step}
    critic |= {"critic/variance": 0.125, "critic/variance_mean_baseline": 0.25}
    return metrics(step, **critic | {"turns/mean": 3.5, "invalid": 0.125} | changes)


def write_run(folder, steps=3, info=None, config=None, **logs):
    folder.mkdir(parents=True)
    taken = range(1, steps + 1)
    settings = {
        "model": {"name": "tiny"},
        "algorithm": {"preset": "gdpo"},
        "rollout": {"group_size": K, "max_new_tokens": 16, "temperature": 1.0, "top_p": 1.0, "top_k": 0},
        "train": {"steps": steps, "learning_rate": 1e-5},
        "eval": {"every": 3},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(settings | (config or {})))
    (folder / "run.json").write_text(json.dumps({"format": 1} | (info or {})))
    usual = {
        "metrics": map(metrics, taken),
        "evals": [evaluation(0), evaluation(steps)],
        "episodes": (episode for step in taken for episode in group(step)),
    }
    for name, lines in (usual | logs).items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    return load_run(folder)


def branched_run(folder, lines):
    """Branched at step 2, best on the validation set at step 4, and stopped early at step 6 of 9."""
    branch = {"run": "/runs/first", "step": 2, "changed": {"train.learning_rate": ["1e-05", "3e-06"]}}
    info = {"kind": "train", "branched_from": branch, "validation_sets": ["validation"]}
    info["stopped_early"] = {"step": 6, "reason": "patience"}
    evals = []
    for step, right in {0: 1, 2: 2, 4: 4, 6: 3}.items():
        outcomes = [[int(n < right) for n in range(K)]] * 3
        evals += [evaluation(step, outcomes, set="validation", split="validation", failed=0), evaluation(step)]
    run = write_run(folder, 9, info, metrics=lines, evals=evals, episodes=[])
    (folder / "checkpoints/step-000006").mkdir(parents=True)
    return run


def arm(name, mean, difference=None, **changes):
    estimate = results.Estimate(mean=mean, interval=(mean - 0.05, mean + 0.05))
    by_seed = (mean - 0.02, mean + 0.02)
    measure = results.Measure(share=True, before=None, after=estimate, by_seed=by_seed, difference=difference)
    bands = {"low": (0.1, 0.3), "high": (0.3, 0.9), "lowest": (0.2, by_seed[0]), "highest": (0.2, by_seed[1])}
    curve = results.Curve(steps=(0, 10), seconds=(0, 77.0), mean=(0.2, mean), **bands)
    fields = {"measures": {"accuracy": measure}, "training": {"entropy": estimate}, "curves": {"accuracy": curve}}
    return results.Arm(name=name, seeds=(0, 1), runs=(f"{name}/seed-0", f"{name}/seed-1"), **fields | changes)


def comparison(first="grpo", second="rloo", **changes):
    gap = results.Difference(mean=0.125, call="higher", interval=(0.03, 0.22), p=0.02, detectable=0.11)
    fields = {
        "verdict": (f"{second} is higher than {first}.",),
        "arms": (arm(first, 0.5), arm(second, 0.625, gap)),
        "settings": {"algorithm.preset": {first: first, second: second}},
    }
    return results.Comparison(measure="accuracy", problems=200, **fields | changes)


class Written:
    """What a page holds, without a browser."""

    def __init__(self, path):
        html = path.read_text(encoding="utf-8")
        main = html[html.rindex("<body", 0, html.index("<main>")) : html.index("</main>")]
        embedded = r'<script type="application/json">(.*?)</script>'
        data = [json.loads(found) for found in re.findall(embedded, main)]
        self.charts = {chart["title"]: chart for chart in data if isinstance(chart, dict)}
        self.groups = [run["groups"] for runs in data if isinstance(runs, list) for run in runs]
        self.text = " ".join(unescape(re.sub(r"<[^>]*>", " ", re.sub(embedded, "", main))).split())

    def points(self, title, name=""):
        [series] = [series for series in self.charts[title]["series"] if series["name"] == name]
        return dict(zip(series["x"], series["y"], strict=True))
