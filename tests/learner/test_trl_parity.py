"""The settings in docs/migrating.md move the weights as TRL does.

`benchmarks/trl_parity/compare.py --record` made trl_parity.json from TRL's own GRPOTrainer.
"""

import json
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest
import tiny
import torch
from episodes import group, turn

import covey
from covey.learner.learner import Learner
from covey.model.support import as_policy
from covey.training.loop import learn

BENCHMARK = Path(__file__).parents[2] / "benchmarks/trl_parity"
fixture = SimpleNamespace(**run_path(str(BENCHMARK / "fixture.py")))
cases = SimpleNamespace(**run_path(str(BENCHMARK / "cases.py")))
RECORD = json.loads(Path(__file__).with_name("trl_parity.json").read_text())


@torch.no_grad()
def as_group(rows, sampler, temperature):
    turns = []
    for row in rows:
        prompt, response = ([fixture.PIECES.index(piece) for piece in text] for text in row[:2])
        logprobs = tiny.logprobs(sampler, prompt, response, temperature)[0].tolist()
        turns.append(turn(prompt, response, logprobs, truncated=response[-1] != fixture.STOP))
    rewards = {name: [row[column] for row in rows] for column, name in enumerate(fixture.REWARD_WEIGHTS, 2)}
    return group(rewards, turns, list(fixture.REWARD_WEIGHTS.values()))


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if case.equal])
def test_mapped_settings_move_the_weights_as_trl_does(name):
    config, recorded = covey.Config(**cases.covey_settings(cases.CASES[name])), RECORD["cases"][name]
    temperature, size, sampler = config.rollout.temperature, fixture.GROUP_SIZE, fixture.model()
    policy = as_policy(fixture.model(), True)[0]
    learner = Learner(policy, config.algorithm, config.train, temperature, fixture.MAX_NEW_TOKENS)
    for step, number in enumerate(recorded["batches"], 1):
        rows = RECORD["batches"][number]
        sampler.load_state_dict(policy.model.state_dict())
        learn(learner, [as_group(rows[i : i + size], sampler, temperature) for i in range(0, len(rows), size)], step)

    ours, theirs = fixture.project(fixture.movement(policy.model.state_dict())), torch.tensor(recorded["projections"])
    assert (ours - theirs).norm() < cases.CASES[name].tolerance * theirs.norm()
