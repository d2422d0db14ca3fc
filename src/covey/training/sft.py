"""Supervised fine-tuning: checking the examples, and starting or resuming the run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.chat.conversation import DemonstrationEncoder
from covey.chat.renderer import ChatRenderer
from covey.config.schema import Config
from covey.errors import InputError
from covey.model.info import read_model_info
from covey.rewards.config import RewardConfig
from covey.rewards.grader import Grader
from covey.run.reader import Run
from covey.tasks.demonstrations import Demonstrations, filled_columns, size_of
from covey.tasks.loading import load_data
from covey.tasks.splits import merged
from covey.training.console import Progress
from covey.training.destination import Destination
from covey.training.evaluator import Evaluator
from covey.training.health import Health
from covey.training.held_out import History
from covey.training.setup import load_policy, set_up
from covey.types import Problem, Turn
from covey.utils.distributed import SINGLE_PROCESS, Ranks

SFTExample = tuple[Turn, ...]

_REMEMBERED_TOKENS = 2_000_000


class SFTDataset:
    def __init__(self, config: Config, progress: Progress) -> None:
        # The rows need no answers, and this is a reward that asks for none.
        rewards = [RewardConfig.read("length")]
        self.data = load_data(config.task, seed=config.seed, rewards=rewards, need_test=config.eval.every > 0)
        setting = config.task.response_column
        self._training = {name: Demonstrations.find(problems, setting) for name, problems in self.data.training.items()}
        self._tests = dict(self._tests_with_responses())
        self.source = read_model_info(config.model)
        self._transcriber = DemonstrationEncoder(ChatRenderer(config.model, self.source), self.source)
        self._known: dict[str, SFTExample] = {}
        self._room = _REMEMBERED_TOKENS
        for warning in self.data.warnings:
            progress.warn(warning)
        self._check_rows(config, progress)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(shown.column for shown in self._training.values()))

    def example(self, problem: Problem) -> SFTExample:
        """Remembered for later passes, while there is room: for a tiny model tokenising is a third of a step."""
        if (turns := self._known.get(problem.id)) is None:
            turns = self._transcriber.turns(self._training[problem.source].of(problem))
            self._room -= sum(len(turn.prompt_ids) + len(turn.response_ids) for turn in turns)
            if self._room >= 0:
                self._known[problem.id] = turns
        return turns

    def held_out(self) -> list[Turn]:
        shown = (test.of(problem) for name, test in self._tests.items() for problem in self.data.tests.get(name, ()))
        return [turn for each in shown for turn in self._transcriber.turns(each)]

    def _tests_with_responses(self) -> Iterator[tuple[str, Demonstrations]]:
        """Only a column that is trained on counts: bare answers say little of a model taught whole responses."""
        for name, problems in self.data.tests.items():
            wanted = [self._training[name].column] if name in self._training else self.columns
            if column := next(filter(filled_columns(problems).__contains__, wanted), None):
                yield name, Demonstrations(problems, column)

    def _check_rows(self, config: Config, progress: Progress) -> None:
        limits = {f"the model's context of {self.source.context} tokens": self.source.context}
        if config.rollout.max_prompt_tokens:
            both = config.rollout.max_prompt_tokens + config.rollout.max_new_tokens
            limits[f"rollout.max_prompt_tokens and rollout.max_new_tokens, {both} together"] = both
        limit, what = min(((size, what) for what, size in limits.items() if size), default=(None, ""))
        sets = [*self._training.values(), *self._tests.values()]
        if not (overlong := {name: length for each in sets for name, length in self._overlong(each, limit)}):
            return
        name, length = next(iter(overlong.items()))
        if config.task.overlong != "drop":
            raise InputError(
                f"{name}: the example has {length} tokens, too long for {what} ({len(overlong)} in all are); "
                f'shorten such examples, or set task.overlong = "drop"'
            )
        self.data = self.data.without(overlong)
        progress.warn(f"dropped {len(overlong)} examples too long for {what}; the first is {name}")

    def _overlong(self, demonstrations: Demonstrations, limit: int | None) -> Iterator[tuple[str, int]]:
        """A row is tokenised if it has a new shape, which the template may refuse, pictures, or perhaps too many bytes.

        The first of a shape has at least as many tokens as the template adds to any.
        """
        firsts: dict[object, int] = {}
        for problem in demonstrations.problems:
            shown = demonstrations.of(problem)
            size, shape = size_of(shown), (bool(problem.tools), *((m["role"], *m) for m in shown.messages))
            if shape not in firsts or problem.images or (limit and size + firsts[shape] > limit):
                length = max(len(t.prompt_ids) + len(t.response_ids) for t in self._transcriber.turns(shown))
                firsts[shape] = min(firsts.get(shape, length), length)
                if limit and length > limit:
                    yield problem.id, length


def sft(
    config: Config,
    *,
    out: Path,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    ranks: Ranks = SINGLE_PROCESS,
) -> Run:
    """Accuracy is measured beside the held-out loss if the config names a task or lists rewards."""
    progress, task = Progress(quiet=not ranks.is_main), config.task
    with ExitStack() as stack:
        destination = Destination(stack, "sft", config, out, resume, ranks)
        config = destination.config
        lessons = SFTDataset(config, progress)
        graded = config.eval.every > 0 and bool(config.rewards or task.name)
        setup = stack.enter_context(set_up(config, training=False, progress=progress, ranks=ranks)) if graded else None
        destination.check(lessons.data, lessons.source, progress)
        trained = destination.trained_before(lessons.data, lessons.source)
        lessons.data = destination.held_out(lessons.data, trained, progress)
        if setup is not None:  # quietly, as these are the same test sets
            unseen = destination.held_out(setup.data, merged(trained, lessons.data.training_keys), Progress(quiet=True))
            setup = replace(setup, data=unseen)

        from covey.training.teacher import Teacher

        if setup is None:
            policy, examiner, grader = load_policy(config, lessons.source, progress, ranks=ranks), None, Grader({})
        else:
            policy, sampler = setup.load()
            examiner, grader = Evaluator(setup, sampler), setup.grader
        with destination.writing(policy, lessons.data.fingerprint) as writer:
            health = Health(grader, progress, writer.run)
            teacher = Teacher(config, lessons, policy, writer, progress, health, examiner)
            teacher.run(History(lessons.data, trained), on_step)
    return writer.run
