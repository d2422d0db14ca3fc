"""A step of supervised training."""

import time
from typing import Any

import torch

from covey.config.schema import Config, preset
from covey.learner.learner import Learner
from covey.model.policy import Policy
from covey.run.writer import RunWriter
from covey.training.console import Progress
from covey.training.evaluator import Evaluator
from covey.training.health import Health
from covey.training.loop import Loop, is_due
from covey.training.sft import SFTDataset
from covey.types import Episode, Group, Problem, Turn

_KEPT_METRICS = ("loss", "grad_norm", "learning_rate", "refused_updates", "micro_batch_tokens")
_HELD_OUT_TOKENS = 1024  # in one pass


class Teacher(Loop):
    """Cross-entropy is the policy gradient of a reward of 1, so the learner is the one that `covey train` uses."""

    def __init__(
        self,
        config: Config,
        lessons: SFTDataset,
        policy: Policy,
        writer: RunWriter,
        progress: Progress,
        health: Health,
        examiner: Evaluator | None,
    ) -> None:
        imitation = preset("grpo", advantage="reinforce", objective={"name": "reinforce", "aggregation": "token-mean"})
        super().__init__(
            config=config,
            progress=progress,
            writer=writer,
            learner=Learner(policy, imitation, config.train, temperature=1.0, max_length=1, ranks=writer.ranks),
            source=lessons.source,
            health=health,
            examiner=examiner,
        )
        self._lessons = lessons

    def plan(self) -> dict[str, str]:
        steps, rows, size = self._config.train.steps, self._config.rollout.prompts, self._lessons.data.train_size
        return {
            "learns": f"the assistant's tokens in {', '.join(map(repr, self._lessons.columns))}",
            "steps": f"{steps} of {rows} examples (rollout.prompts): {steps * rows / size:.2g} passes over {size:,}",
        }

    def step(self, step: int) -> dict[str, Any]:
        started, config = time.perf_counter(), self._config
        rows = config.rollout.prompts
        with self.saving_on_fault(step - 1):
            groups = [self._group(problem) for problem in self._lessons.data.take((step - 1) * rows, rows)]
        prepared = time.perf_counter()
        metrics = self.learn(groups, step).metrics
        finished = time.perf_counter()
        line = {
            "step": step,
            **{name: metrics[name] for name in _KEPT_METRICS if name in metrics},
            "tokens/trained": sum(group.episodes[0].length for group in groups),
            "time/step": finished - started,
            "time/learn": finished - prepared,
        }
        if is_due(step, config.eval.every, config.train.steps) and (held_out := self._lessons.held_out()):
            line["held_out_loss"] = self._loss_on(held_out)
        return line

    def _group(self, problem: Problem) -> Group:
        episode = Episode(turns=self._lessons.example(problem), rewards={"shown": 1.0})
        return Group(problem=problem, episodes=(episode,), reward_weights={"shown": 1.0}, outcomes=(None,))

    @torch.no_grad()
    def _loss_on(self, turns: list[Turn]) -> float:
        self._progress.doing("measuring the held-out loss")
        count = max(1, _HELD_OUT_TOKENS // max(len(turn.prompt_ids) + len(turn.response_ids) for turn in turns))
        passes = (self._learner.policy(turns[first : first + count])[0] for first in range(0, len(turns), count))
        return -torch.cat(list(passes)).mean().item()
