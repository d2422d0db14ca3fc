"""Prepare 16 short decision points of tau-bench's airline trajectories, to show that every stage runs on real ones.

    python studies/recall/tau_bench.py airline_policy.md gpt-4o-airline.json OUT

No teacher is asked. Each action is labelled with the rule that shares most words with it, which is not a true label.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from covey.recall.preparation import prepare
from covey.recall.rewards import overlap, split_words
from covey.recall.rules import read_rules

KEPT = {"train": 8, "validation": 0, "test": 1}  # of calls, and as many replies

if __name__ == "__main__":
    policy, trajectories, out = map(Path, sys.argv[1:])
    rules = {rule.id: split_words(rule.text) for rule in read_rules(policy)}
    trials = json.loads(trajectories.read_text())
    for message in (message for trial in trials for message in trial["traj"] if message["role"] == "assistant"):
        words = split_words(f"{message.get('content')} {message.get('tool_calls')}".replace("_", " "))
        _, nearest = max((overlap(words, rule), id) for id, rule in rules.items())
        message |= {"rules": [nearest], "labelled_by": "model:word-overlap"}
    with TemporaryDirectory() as folder:
        (labelled := Path(folder) / "trials.json").write_text(json.dumps(trials))
        prepare(policy, [labelled], out)
    for split, count in KEPT.items():
        lines = sorted((out / f"{split}.jsonl").read_text().splitlines(keepends=True), key=len)
        calls = [line for line in lines if json.loads(line)["action"].get("tool_calls")]
        replies = [line for line in lines if not json.loads(line)["action"].get("tool_calls")]
        (out / f"{split}.jsonl").write_text("".join(calls[:count] + replies[:count]))
