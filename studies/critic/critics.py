"""Train critics on the saved episodes, a batch per step as in a run, and print how much variance each explains.

Usage: critics.py RUN.toml EPISODES.pickle SPLIT [ARM ...]
"""

import gc
import pickle
import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from covey.config.loading import configure
from covey.learner.learner import Learner
from covey.model.value_head import LeastSquaresHead
from covey.training.console import Progress
from covey.training.loop import learn
from covey.training.setup import build_learner, build_loader
from covey.types import Group
from covey.utils.malloc import reusing_memory

GRADIENT, RATE = "critic.head=gradient", "critic.learning_rate=1e-3"
RESAMPLES = 2000


@dataclass(frozen=True)
class Arm:
    settings: Sequence[str] = ()
    replay: int = 0
    """How many batches of earlier groups are added to each step."""
    reads_start: bool = True
    steps: int = 60


ARMS = {
    "before": Arm([GRADIENT]),
    "rate": Arm([GRADIENT, RATE]),
    "updates": Arm([GRADIENT, "train.updates=4"]),
    "lambda": Arm([GRADIENT, "algorithm.advantage.lam=0.7"]),
    "fit-only": Arm(reads_start=False),
    "after": Arm(),
    "after-10-steps": Arm(steps=10),
    "after-30-steps": Arm(steps=30),
    "after-blank": Arm(["model.name={lab}/blank"]),
    "after-frozen": Arm(["critic.learning_rate=1e-30"]),
    "after-rate": Arm([RATE]),
    "after-updates": Arm(["train.updates=4"]),
    "after-lambda": Arm(["algorithm.advantage.lam=0.7"]),
    "after-clip": Arm(["train.updates=4", "critic.value_clip=0.2"]),
    "after-lora": Arm(["critic.lora_rank=8"]),
    "after-replay": Arm(["train.updates=4"], replay=3),
}


class OwnStateOnly(LeastSquaresHead):
    """Treats each token as a reply of its own, so that it sees no state but the token's."""

    def features(self, states: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
        return super().features(states, [1] * len(states))


def train(run_toml: str, arm: Arm, batches: list[list[Group]]) -> Learner:
    """Return a learner whose critic has seen the batches. The critic is warming up throughout, so the policy stays."""
    settings = [setting.format(lab=Path(run_toml).parent) for setting in arm.settings]
    config = configure(run_toml, ["algorithm.preset=ppo", f"critic.warmup_steps={arm.steps}", *settings])
    learner = build_learner(config, build_loader(config, Progress(quiet=True)).load_policy(), exact=True)
    if not arm.reads_start:
        learner.critic.model.fitted_head.__class__ = OwnStateOnly
    rng = random.Random(0)
    for step, groups in enumerate(batches[: arm.steps], 1):
        replayed = rng.choices(list(chain(*batches[:step])), k=arm.replay * len(groups))
        learn(learner, [*groups, *replayed], step)
    return learner


def returns_of(group: Group) -> np.ndarray:
    return np.array([group.total(episode) for episode in group.episodes for _ in range(episode.length)])


def sums(errors: np.ndarray, noise: float = 0, noise_of_sum: float = 0) -> list[float]:
    """Return a group's count, sum, sum of squares and squared sum of errors, less what noise adds to the last two."""
    return [len(errors), errors.sum(), errors @ errors - noise, errors.sum() ** 2 - noise_of_sum]


@torch.no_grad()
def critic_sums(learner: Learner, group: Group) -> list[float]:
    turns = [turn for episode in group.episodes for turn in episode.turns]
    return sums(returns_of(group) - learner.critic.model(turns).values.numpy())


def perfect_sums(group: Group, rollouts: dict[tuple[int, ...], list[float]]) -> list[float]:
    """A state's mean over n rollouts misses its true value with variance s²/n. Tokens with one state share the miss."""
    turns = [turn for episode in group.episodes for turn in episode.turns]
    states = [turn.prompt_ids + turn.response_ids[:count] for turn in turns for count in range(len(turn.response_ids))]
    visits = np.array(list(Counter(states).values()))
    noise = np.array([np.var(rollouts[state], ddof=1) / len(rollouts[state]) for state in Counter(states)])
    values = np.array([np.mean(rollouts[state]) for state in states])
    return sums(returns_of(group) - values, visits @ noise, visits**2 @ noise)


def variances(by_group: list[list[float]]) -> np.ndarray:
    """Return the variance overall and within groups, [2, 1 + RESAMPLES]: of the maps, then of each resample of them."""
    maps = len(by_group)
    draws = np.vstack([np.ones(maps), np.random.default_rng(0).multinomial(maps, [1 / maps] * maps, RESAMPLES)])
    count, total, squares, squared_sum = np.array(by_group).T
    tokens = draws @ count
    overall = draws @ squares / tokens - (draws @ total / tokens) ** 2
    return np.array([overall, draws @ (squares - squared_sum / count) / tokens])


def cell(figures: np.ndarray) -> str:
    low, high = np.percentile(100 * figures[1:], [2.5, 97.5])
    return f"{100 * figures[0]:.1f} ({low:.1f} to {high:.1f})".replace("-", "−")


def main(run_toml: str, saved: dict, split: str, names: Sequence[str]) -> None:
    groups = saved[split]
    total = variances([sums(returns_of(group)) for group in groups])
    print("| critic | overall | within groups | gain over the first | share of perfect, overall | within groups |")
    if split == "test":
        perfect = 1 - variances(list(map(perfect_sums, groups, saved["returns"]))) / total
        print("| perfect |", " | ".join(map(cell, perfect)), "|")
    first = None
    for name in names:
        learner = train(run_toml, ARMS[name], saved["train"])
        explained = 1 - variances([critic_sums(learner, group) for group in groups]) / total
        first = explained[0] if first is None else first
        figures = [*explained, explained[0] - first, *(explained / perfect if split == "test" else ())]
        print(f"| {name} |", " | ".join(map(cell, figures)), "|", flush=True)


if __name__ == "__main__":
    episodes = pickle.loads(Path(sys.argv[2]).read_bytes())
    gc.freeze()
    with reusing_memory():
        main(sys.argv[1], episodes, sys.argv[3], sys.argv[4:] or list(ARMS))
