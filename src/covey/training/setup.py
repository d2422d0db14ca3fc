"""Building a run's components from its config. Whatever can be refused is refused before the weights load."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from covey.chat.conversation import DemonstrationEncoder
from covey.chat.renderer import ChatRenderer
from covey.config.schema import Config
from covey.data.columns import plain_name
from covey.engine.config import GuideConfig
from covey.engine.protocol import Engine
from covey.errors import InputError
from covey.model.info import ModelInfo
from covey.rewards.grader import Grader
from covey.rewards.success import SuccessCriterion
from covey.rollout.edits import Demonstrator, Editor, TurnEncoder
from covey.rollout.episode import EnvFactory
from covey.rollout.worker import RolloutWorker
from covey.tasks.demonstrations import RESPONSE_COLUMNS, Demonstrations, filled_columns
from covey.tasks.loading import TaskData, load_data
from covey.tasks.problems import ProblemSet
from covey.training.console import Progress
from covey.training.environments import open_environments
from covey.training.trained_model import open_sources
from covey.types import Episode, Message
from covey.utils.distributed import SINGLE_PROCESS, Ranks

if TYPE_CHECKING:
    from covey.engine.vllm.opening import Start
    from covey.model.pair import ModelPair
    from covey.model.policy import Policy

_TRIED = 16  # problems of each source
_WORKED = [name for name in RESPONSE_COLUMNS if name != "answer"]


def open_editor(setup: "Setup") -> Editor | None:
    algorithm = setup.config.algorithm
    if algorithm.episode_edit is None and algorithm.group_edit is None:
        return None
    reteller = TurnEncoder(setup.renderer, DemonstrationEncoder(setup.renderer, setup.source))
    demonstrator = _demonstrator(setup, reteller) if algorithm.needs("demonstration") else None
    return Editor(reteller=reteller, judge=setup.judge, context=setup.episode_context, demonstrator=demonstrator)


def _demonstrator(setup: "Setup", reteller: TurnEncoder) -> Demonstrator:
    config, training = setup.config, setup.data.training
    kind, part = next(pair for pair in config.algorithm.parts() if "demonstration" in pair[1].inputs())
    needy = f"algorithm.{kind}: {part.name} needs reference solutions"
    columns = {name: found for name, rows in training.items() if (found := _column(rows, config.task.response_column))}
    for source in (name for name in training if name not in columns and name not in setup.worlds):
        raise InputError(
            f"{needy}, and {source!r} has none in {', '.join(_WORKED)}; name their column in task.response_column "
            f'("answer" will do if the bare answer is the response that you want)'
        )
    demonstrator = Demonstrator(
        columns=columns,
        worlds=setup.worlds,
        reteller=reteller,
        grader=setup.grader,
        config=config.rollout,
        context=setup.episode_context,
        max_steps=config.train.steps,
    )
    for problems in training.values():
        _try(demonstrator, problems, setup, needy)
    return demonstrator


def _column(problems: ProblemSet, setting: str | None) -> Demonstrations | None:
    """Bare answers are taken only when asked for: they would teach the model to skip its reasoning."""
    worked = any(plain_name(name) in _WORKED for name in filled_columns(problems))
    return Demonstrations.find(problems, setting) if setting or worked else None


def _try(demonstrator: Demonstrator, problems: ProblemSet, setup: "Setup", needy: str) -> None:
    source, count = problems.source, min(_TRIED, len(problems))
    tried = [problems[len(problems) * i // count] for i in range(count)]
    found = demonstrator.episodes([(problem, seed) for seed, problem in enumerate(tried)], step=0)
    reasons, episodes = [f for f in found if isinstance(f, str)], [f for f in found if isinstance(f, Episode)]
    if not episodes:
        raise InputError(f"{needy}, and none of {count} problems of {source!r} has one that will do. {reasons[0]}")
    if reasons:
        setup.progress.warn(f"{needy}, and {len(reasons)} of {count} problems tried have none. {reasons[0]}")
    if not any(setup.judge.outcome(source, episode.rewards) for episode in episodes):
        setup.progress.warn(f"{needy}, but the rewards call none of {len(episodes)} from {source!r} right")


_PROBLEMS_CHECKED = 2000  # of each training source; test sets are checked whole


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: Config
    data: TaskData
    grader: Grader
    judge: SuccessCriterion
    source: ModelInfo
    base: ModelInfo | None
    """With `eval.guide`, the model that `source` was tuned from."""
    renderer: ChatRenderer
    progress: Progress
    worlds: Mapping[str, EnvFactory]
    ranks: Ranks
    closing: ExitStack
    editor: Editor | None = None
    """In training, if the algorithm edits what is sampled."""
    vllm: "Start | None"
    """Starts it, if it is the engine."""

    @property
    def episode_context(self) -> int | None:
        return min(filter(None, (self.source.context, self.config.rollout.max_episode_tokens)), default=None)

    @property
    def max_turns(self) -> int:
        """The most turns in an episode of training."""
        return max((self.worlds[name].max_turns for name in self.data.train_sources if name in self.worlds), default=1)

    def load(self, trained: bool = True, overlapping: bool = False) -> tuple["Policy", RolloutWorker]:
        """If `overlapping`, the sampler may work in another thread while the policy is trained."""
        if self.vllm is None:
            policy = load_policy(self.config, self.source, self.progress, trained, self.ranks)
            sampler = self.sampler_of(policy, apart=overlapping or policy.staged)
        else:
            sampler = self._sampler(started(self.vllm, self.config, self.progress))
            policy = load_into(sampler.engine, self.config, self.source, self.progress, trained, self.ranks)
        return policy, replace(sampler, ranks=self.ranks.with_new_group()) if overlapping else sampler

    def load_pair(self) -> "ModelPair":
        assert self.base is not None
        return load_both(self.config, self.base, self.source, self.progress)

    def sampler_of(self, policy: "Policy", vocabulary: int | None = None, apart: bool = False) -> RolloutWorker:
        from covey.engine.build import build_engine

        return self._sampler(build_engine(policy, self.config.engine, self.source.context, vocabulary, apart))

    def guided_sampler(self, pair: "ModelPair", guide: GuideConfig) -> RolloutWorker:
        from covey.engine.build import build_guided_engine

        return self._sampler(build_guided_engine(pair, guide, self.config.engine, self.source.context))

    def _sampler(self, engine: Engine) -> RolloutWorker:
        config = self.config
        self.closing.callback(engine.close)
        return RolloutWorker(
            engine=engine,
            renderer=self.renderer,
            grader=self.grader,
            judge=self.judge,
            max_steps=config.train.steps,
            worlds=self.worlds,
            config=config.rollout,
            context=self.episode_context,
            ranks=self.ranks,
        )


def load_policy(
    config: Config, source: ModelInfo, progress: Progress, trained: bool = True, ranks: Ranks = SINGLE_PROCESS
) -> "Policy":
    from covey.model.support import open_policy

    policy, reason = open_policy(config.model, source, config.seed, trained, staged=ranks.size > 1)
    _say_if_plain(reason, progress)
    return policy


def load_both(config: Config, base: ModelInfo, tuned: ModelInfo, progress: Progress) -> "ModelPair":
    from covey.model.pair import load_pair

    pair, reason = load_pair(config.model, base, tuned)
    _say_if_plain(reason, progress)
    return pair


def _say_if_plain(reason: str | None, progress: Progress) -> None:
    if reason is not None:
        progress.say(f"Taking the plain path, which is slower, rather than the fast one: {reason}.")


def prepared_vllm(
    config: Config, source: ModelInfo, progress: Progress, ranks: Ranks = SINGLE_PROCESS
) -> "Start | None":
    if config.engine.name != "vllm":
        return None
    from covey.engine.vllm.opening import prepare_vllm

    return prepare_vllm(config.engine, config.model, source, ranks, progress.warn)


def started(vllm: "Start", config: Config, progress: Progress) -> Engine:
    """Before the policy loads, so that vLLM finds the GPU empty, and what it refuses is refused early."""
    if not config.engine.servers:
        progress.say("Starting vLLM.")
    return vllm()


def load_into(
    vllm: Engine, config: Config, source: ModelInfo, progress: Progress, trained: bool, ranks: Ranks = SINGLE_PROCESS
) -> "Policy":
    """Whatever weights vLLM came with are replaced. A policy that is not trained is never run, so stays on the CPU."""
    from covey.model.support import open_policy

    if trained:
        policy = load_policy(config, source, progress, trained, ranks)
    else:
        policy, _ = open_policy(config.model, source, config.seed, trained, staged=True)
    ranks.run_on_all(lambda: vllm.update_weights(0, policy))
    vllm.rest()
    return policy


@contextmanager
def set_up(
    config: Config,
    *,
    training: bool,
    data: Any = None,
    test: Any = None,
    progress: Progress | None = None,
    validate: bool = False,
    ranks: Ranks = SINGLE_PROCESS,
) -> Iterator[Setup]:
    """With `validate`, the validation split stands in for the test sets."""
    progress = progress or Progress()
    problems = load_data(
        config.task,
        seed=config.seed,
        rewards=config.rewards,
        data=data,
        test=test,
        need_train=training or (validate and not config.task.validation),  # a task's own comes with its training split
        need_test=not training or config.eval.every > 0,
    )
    if validate:
        if problems.validation is None:
            raise InputError(
                "task.validation: tuning needs a validation split; give one, as a task's own, if it has one, "
                "goes only with its own training and test splits"
            )
        problems = replace(problems, tests={"validation": problems.validation}, left_out={})
    with Grader(problems.rewards, warn=progress.warn) as grader, ExitStack() as closing:
        judge = SuccessCriterion(problems.success, grader)
        warnings = grader.check_problems(chain(problems.sample(_PROBLEMS_CHECKED), *problems.tests.values()))
        source, base = open_sources(config)
        if training and source.processor is not None and config.algorithm.needs("values"):
            raise InputError(
                f"algorithm: {source.name} is a vision-language model, and a critic cannot be made of one; "
                f"choose a preset with no critic, such as grpo"
            )
        vllm = prepared_vllm(config, source, progress, ranks)
        renderer = ChatRenderer(config.model, source)
        problems, dropped = _without_overlong(problems, config, renderer, source.context)
        for warning in (*problems.warnings, *warnings, *dropped):
            progress.warn(warning)
        setup = Setup(
            config=config,
            data=problems,
            grader=grader,
            judge=judge,
            source=source,
            base=base,
            renderer=renderer,
            progress=progress,
            worlds=open_environments(problems, config.rollout, renderer, progress, grader.watchdog),
            ranks=ranks,
            closing=closing,
            vllm=vllm,
        )
        yield replace(setup, editor=open_editor(setup)) if training else setup


def _without_overlong(
    data: TaskData, config: Config, renderer: ChatRenderer, context: int | None
) -> tuple[TaskData, list[str]]:
    """A token has at least one byte, so only prompts of many bytes, or with pictures, need to be tokenised."""
    first = [*data.sample(1), *(problems[0] for problems in data.tests.values())]
    template = max(len(renderer.encode(replace(problem, prompt=_emptied(problem.prompt)))) for problem in first)
    limits = {f"the model's context of {context} tokens": context and context - 1}
    limits["rollout.max_prompt_tokens"] = config.rollout.max_prompt_tokens
    limit, what = min(((size, what) for what, size in limits.items() if size), default=(None, ""))
    suspects = chain(data.with_images(), data.longer_than(max(0, limit - template)) if limit else ())
    lengths = ((p.id, len(renderer.encode(p))) for p in suspects)
    overlong = {name: length for name, length in lengths if limit and length > limit}
    if not overlong:
        return data, []
    name, length = next(iter(overlong.items()))
    if config.task.overlong == "drop":
        return data.without(overlong), [f"dropped {len(overlong)} prompts too long for {what}; the first is {name}"]
    raise InputError(
        f"{name}: the prompt has {length} tokens, too long for {what} ({len(overlong)} in all are); "
        f'shorten such prompts, or set task.overlong = "drop"'
    )


def _emptied(prompt: str | Sequence[Message]) -> str | list[Message]:
    """What is left of a prompt's tokens is what the chat template adds."""
    return "." if isinstance(prompt, str) else [{**message, "content": "."} for message in prompt]
