"""A training batch: the next problems, sampled, edited, filtered and refilled."""

import operator
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from covey.algorithm.config import AlgorithmConfig
from covey.algorithm.inputs import Pool
from covey.algorithm.parts import Curriculum
from covey.engine.protocol import Sampling
from covey.errors import InputError, brief
from covey.rollout.config import EvalConfig, RolloutConfig
from covey.rollout.edits import Editor
from covey.rollout.worker import Rollout, RolloutWorker
from covey.tasks.loading import TaskData
from covey.types import Group
from covey.utils.seeds import derive_seeds

_OWN_KINDS = ("curriculum", "episode_edit", "group_edit", "filter")


def sampling_for(rollout: RolloutConfig, stop_ids: frozenset[int], evaluation: EvalConfig | None = None) -> Sampling:
    names = {"max_new_tokens", "temperature", "top_p", "top_k"}
    changed = {} if evaluation is None else evaluation.model_dump(include=names, exclude_none=True)
    return Sampling(stop_ids=stop_ids, **rollout.model_dump(include=names) | changed)


class Collector:
    """It has its own copy of the algorithm's parts, since it may be a step ahead of the learner, in another thread.

    Every rank sees every group, so the parts' states are the same on all of them.
    """

    def __init__(
        self,
        sampler: RolloutWorker,
        data: TaskData,
        config: RolloutConfig,
        sampling: Sampling,
        algorithm: AlgorithmConfig,
        editor: Editor | None,
        seed: int,
    ) -> None:
        self._sampler, self._data, self._config, self._sampling = sampler, data, config, sampling
        self._algorithm, self._editor, self._seed = algorithm.model_copy(deep=True), editor, seed
        self.position = 0
        """How many problems have been drawn. Saved in checkpoints."""

    def state(self) -> dict[str, Any]:
        """A copy, which later batches leave as it is."""
        return {"position": self.position, "parts": self._algorithm.states(_OWN_KINDS)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._algorithm.restore(state["parts"])

    def collect(self, step: int) -> tuple[list[Group], Rollout]:
        """The groups to train on, and everything that was sampled to get them, as it was sampled."""
        wanted, keep = self._config.prompts, self._algorithm.filter
        kept: list[Group] = []
        everything = Rollout()
        for _ in range(1 if keep is None else keep.max_rounds):
            groups, rollout = self._round(step, self.position + len(everything.groups))
            everything += rollout
            kept += [group for group in groups if keep is None or keep(group)]
            if len(kept) >= wanted:
                break
        self.position += len(everything.groups)
        return kept[:wanted], everything

    def _round(self, step: int, position: int) -> tuple[list[Group], Rollout]:
        algorithm, count = self._algorithm, self._config.prompts
        usual = self._data.places(position, count)
        places = usual if algorithm.curriculum is None else self._chosen(algorithm.curriculum, usual, step, position)
        # By place in the stream, not by id: a small data set can bring one problem twice in a step.
        seeds = [derive_seeds(self._config.group_size, self._seed, step, position + n) for n in range(count)]
        problems = [self._data.training[source][place] for source, place in places]
        rollout = self._sampler.sample(problems, seeds, self._sampling, done=step - 1)
        groups, figures = rollout.groups, {}
        if algorithm.curriculum is not None:
            figures["reordered"] = 1 - (Counter(places) & Counter(usual)).total() / count
            for (_, place), group in zip(places, groups, strict=True):
                algorithm.curriculum.observe(place, group)
        if (editor := self._editor) is not None:
            groups = editor.with_demonstrations(groups, [own[0] for own in seeds], step - 1, self._sampler.ranks)
            groups = [editor.edited(group, algorithm.episode_edit, algorithm.group_edit) for group in groups]
            figures["edited"] = fmean(episode.origin != "sampled" for group in groups for episode in group.episodes)
        return groups, replace(rollout, logged=rollout.logged | figures)

    def _chosen(
        self, curriculum: Curriculum, usual: list[tuple[str, int]], step: int, position: int
    ) -> list[tuple[str, int]]:
        """Each source keeps its share of the batch, and its turns in it."""
        chance = random.Random(*derive_seeds(1, self._seed, "curriculum", position))
        picks = {}
        for source in dict.fromkeys(source for source, _ in usual):
            own = tuple(place for name, place in usual if name == source)
            pool = Pool(source=source, problems=self._data.training[source], usual=own, step=step, random=chance)
            picks[source] = iter(_checked(curriculum(pool), pool, curriculum.name))
        return [(source, next(picks[source])) for source, _ in usual]


def _checked(given: Any, pool: Pool, name: str) -> list[int]:
    try:
        places = list(map(operator.index, given))
    except TypeError:
        places = []
    if len(places) != pool.wanted or not all(0 <= place < len(pool.problems) for place in places):
        raise InputError(
            f"algorithm: {name} returned {brief(given)}, not {pool.wanted} places from 0 to {len(pool.problems) - 1}"
        )
    return places
