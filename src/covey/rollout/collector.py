"""Collecting a training batch: choosing problems, then sampling, editing, filtering and refilling their groups."""

import operator
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from covey.algorithm.config import AlgorithmConfig
from covey.algorithm.inputs import Pool
from covey.algorithm.parts import Curriculum
from covey.engine.protocol import Sampling, StopStrings
from covey.errors import InputError, short_repr
from covey.model.info import ModelInfo
from covey.rollout.config import EvalConfig, RolloutConfig
from covey.rollout.edits import Editor
from covey.rollout.worker import Rollout, RolloutWorker
from covey.tasks.loading import TaskData
from covey.types import Group
from covey.utils.seeds import derive_seeds

_PART_KINDS = ("curriculum", "episode_edit", "group_edit", "filter")  # the parts that act before learning


def sampling_for(rollout: RolloutConfig, model_info: ModelInfo, evaluation: EvalConfig | None = None) -> Sampling:
    """Return the sampling parameters for training or, with its overrides, for an `evaluation`."""
    names = {"max_new_tokens", "temperature", "top_p", "top_k"}
    changed = {} if evaluation is None else evaluation.model_dump(include=names, exclude_none=True)
    decode = partial(model_info.tokenizer.decode, clean_up_tokenization_spaces=False)
    return Sampling(
        stop_ids=model_info.stop_ids,
        stop_strings=StopStrings(rollout.stop, decode) if rollout.stop else None,
        **rollout.model_dump(include=names) | changed,
    )


class Collector:
    """Draws problems from the training stream, and returns their groups ready to train on.

    It has its own copy of the algorithm's parts, since it may run in another thread, a step ahead of the learner. Every
    rank sees every group, so the parts' states are the same on all ranks.
    """

    def __init__(
        self,
        worker: RolloutWorker,
        data: TaskData,
        config: RolloutConfig,
        sampling: Sampling,
        algorithm: AlgorithmConfig,
        editor: Editor | None,
        seed: int,
    ) -> None:
        self._worker, self._data, self._config, self._sampling = worker, data, config, sampling
        self._algorithm, self._editor, self._seed = algorithm.model_copy(deep=True), editor, seed
        self.position = 0
        """How many problems have been drawn. Saved in checkpoints."""

    def state(self) -> dict[str, Any]:
        """Return a copy of the data position and the parts' states, which later batches do not change."""
        return {"position": self.position, "parts": self._algorithm.states(_PART_KINDS)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._algorithm.restore(state["parts"])

    def collect(self, step: int) -> tuple[list[Group], Rollout]:
        """Return the groups to train on, and everything that was sampled to get them, before edits and filtering."""
        wanted, keep = self._config.prompts, self._algorithm.filter
        kept: list[Group] = []
        sampled = Rollout()
        for _ in range(1 if keep is None else keep.max_rounds):
            groups, rollout = self._sample_round(step, self.position + len(sampled.groups))
            sampled += rollout
            kept += [group for group in groups if keep is None or keep(group)]
            if len(kept) >= wanted:
                break
        self.position += len(sampled.groups)
        return kept[:wanted], sampled

    def _sample_round(self, step: int, position: int) -> tuple[list[Group], Rollout]:
        algorithm, count = self._algorithm, self._config.prompts
        indices = usual = self._data.indices(position, count)
        if algorithm.curriculum is not None:
            indices = self._apply_curriculum(algorithm.curriculum, usual, step, position)
        # Seeded by position in the stream, not by id: a small dataset can repeat a problem within a step.
        seeds = [derive_seeds(self._config.group_size, self._seed, step, position + n) for n in range(count)]
        problems = [self._data.training[source][index] for source, index in indices]
        rollout = self._worker.sample(problems, seeds, self._sampling, done=step - 1)
        groups, metrics = rollout.groups, {}
        if algorithm.curriculum is not None:
            metrics["reordered"] = 1 - (Counter(indices) & Counter(usual)).total() / count
            for (_, index), group in zip(indices, groups, strict=True):
                algorithm.curriculum.observe(index, group)
        if (editor := self._editor) is not None:
            groups = editor.with_demonstrations(groups, [own[0] for own in seeds], step - 1, self._worker.ranks)
            groups = [editor.edited(group, algorithm.episode_edit, algorithm.group_edit) for group in groups]
            metrics["edited"] = fmean(episode.origin != "sampled" for group in groups for episode in group.episodes)
        return groups, replace(rollout, logged=rollout.logged | metrics)

    def _apply_curriculum(
        self, curriculum: Curriculum, usual: list[tuple[str, int]], step: int, position: int
    ) -> list[tuple[str, int]]:
        """Let the curriculum choose the problems. Each source keeps its slots in the batch."""
        rng = random.Random(*derive_seeds(1, self._seed, "curriculum", position))
        picks = {}
        for source in dict.fromkeys(source for source, _ in usual):
            own = tuple(index for name, index in usual if name == source)
            pool = Pool(source=source, problems=self._data.training[source], usual=own, step=step, random=rng)
            picks[source] = iter(_check_indices(curriculum(pool), pool, curriculum.name))
        return [(source, next(picks[source])) for source, _ in usual]


def _check_indices(given: Any, pool: Pool, name: str) -> list[int]:
    try:
        indices = list(map(operator.index, given))
    except TypeError:
        indices = []
    if len(indices) != pool.wanted or not all(0 <= index < len(pool.problems) for index in indices):
        raise InputError(
            f"algorithm: {name} returned {short_repr(given)}, "
            f"not {pool.wanted} indices from 0 to {len(pool.problems) - 1}"
        )
    return indices
