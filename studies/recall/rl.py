"""Look for the reason that RL adds little to a warm start on `support`, and compare remedies.

    python studies/recall/rl.py RUN SEEDS    # RUN is a run of lab.toml; the arms are trained beside it

Settings were chosen on requests 4,000 to 4,400 of the training split's generator, and are tested on the next 1,000.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import covey
from covey.config.loading import settings_table
from covey.recall.decision_points import training_row
from covey.recall.rewards import check_citations, recall_rewards
from covey.recall.support import RULES, decisions
from covey.run.statistics import mean_interval
from covey.types import Row

ROWS = [training_row(row, RULES, policy_in_prompt=False) for row in decisions("train", 5400)]
SEEN, HELD_OUT = ROWS[:4000], ROWS[4400:]

SHORT = "train={steps=20,learning_rate=2e-4} rollout.prompts=8 rollout.group_size=8"
LONG = "train={steps=120,learning_rate=7e-4,schedule='linear',warmup_steps=10,adam_betas=[0.9,0.98]} rollout.prompts=24"
ARMS = {
    "short": f"{SHORT} algorithm={{preset='grpo'}}",
    "long": f"{LONG} rollout.group_size=4 algorithm={{advantage='dr-grpo'}}",
    "references": f"{LONG} rollout.group_size=4 algorithm={{advantage='dr-grpo',group_edit='hapo'}}",
    "sft": LONG,
}


def graded(model: Path, rows: Sequence[Row], samples: int, temperature: float) -> list[tuple[str, float, float]]:
    """Sample responses, and return each one's kind of citation, action reward and total reward."""
    prompts = [row["prompt"] for row in rows]
    groups = covey.generate(model, prompts, samples=samples, temperature=temperature, max_new_tokens=80)
    answered = [{**row, "response": turn.text} for row, group in zip(rows, groups, strict=True) for turn in group]
    with TemporaryDirectory() as folder:
        (file := Path(folder) / "responses.jsonl").write_text("".join(json.dumps(row) + "\n" for row in answered))
        scores = covey.score({"task": {"name": "support"}}, file)
    weights = {reward["name"]: reward.get("weight", 1) for reward in recall_rewards()}
    return [
        (kind_of(row), rewards["action"], sum(weights[name] * value for name, value in rewards.items()))
        for row, rewards in zip(answered, scores, strict=True)
    ]


def kind_of(row: Row) -> str:
    cited, true = check_citations(row["response"], RULES), row["rules"]
    if not cited.invented and cited.real == set(true):
        return "right rules"
    if cited.invented or not cited.real & set(true[:1]):
        return "other"
    return "missed exception" if cited.real < set(true) else "added exception"


def print_signal(model: Path) -> None:
    for name, rows in (("trained on", SEEN[:300]), ("held out", HELD_OUT[:300])):
        found = graded(model, rows, 4, 1)
        right, totals = (np.reshape([each[column] for each in found], (-1, 4)) for column in (1, 2))
        varied, lost = (np.ptp(totals, axis=1) > 1e-6).mean(), (right.max(1) == 0).mean()
        print(f"{name}: {right.mean():.1%} right; groups with unequal rewards {varied:.1%}, all wrong {lost:.1%}")
    by_kind = defaultdict(list)
    for kind, action, total in found:
        by_kind[kind, "right action" if action else "wrong action"].append(total)
    for key, values in sorted(by_kind.items()):
        print(f"  {', '.join(key)}: {len(values)} responses, mean reward {np.mean(values):.2f}")


def tested(run: Path) -> list[tuple[str, float, float]]:
    if not (file := run / "held-out.json").exists():
        file.write_text(json.dumps(graded(run / "model", HELD_OUT, 1, 0)))
    return json.loads(file.read_text())


def trained(run: Path, arm: str, seed: int) -> Path:
    out = run.with_name("arms") / f"{arm}-{seed}"
    if not (out / "model").exists():
        stage, train = ("warm-start", covey.sft) if arm == "sft" else ("rl", covey.train)
        own = [f"model.name={run / 'warm-start/model'}", f"seed={seed}", "eval.every=0", "log.report=false"]
        train(settings_table(run / stage / "config.toml", [*own, *ARMS[arm].split()]), out=out, resume=out.exists())
    return out


def print_gains(run: Path, seeds: int) -> None:
    """The interval is paired by request, over the mean of the seeds, whose own results follow it."""
    results = {"warm start": [tested(run / "warm-start")]} | {arm: [] for arm in ARMS}
    for seed in range(1, seeds + 1):
        for arm in ARMS:
            results[arm].append(tested(trained(run, arm, seed)))
    right = {arm: np.array([[each[1] for each in found] for found in runs]) for arm, runs in results.items()}

    def gain(arm: str, over: str) -> str:
        changes = 100 * (right[arm].mean(0) - right[over].mean(0))
        low, high = mean_interval(changes.tolist())
        return f"{changes.mean():+.1f} ({low:+.1f} to {high:+.1f})"

    for arm, runs in results.items():
        kinds = [each[0] for found in runs for each in found]
        errors = (f"{100 * kinds.count(f'{kind} exception') / len(kinds):.1f}" for kind in ("missed", "added"))
        by_seed = ", ".join(f"{100 * share:.1f}" for share in right[arm].mean(1))
        print("", arm, f"{100 * right[arm].mean():.1f}", gain(arm, "warm start"), by_seed, *errors, "", sep=" | ")
    print(f"references over long: {gain('references', 'long')}; sft over references: {gain('sft', 'references')}")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    print_gains(folder, int(sys.argv[2]))
    print_signal(folder / "warm-start/model")
